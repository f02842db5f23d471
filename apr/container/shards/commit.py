"""Putting staged shards and their head in place."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from apr.container.edit import rewrite
from apr.container.header_block import FileSettings
from apr.container.shards.cleanup import remove_old_shards
from apr.container.shards.links import ShardLink
from apr.container.streamed import open_head
from apr.storage.local import LocalFile
from apr.storage.output import Output
from apr.storage.sinks import FileSink
from apr.storage.switch import switch_files
from apr.storage.system import inherit_access, permissions_of
from apr.storage.watch import unwatched
from apr.tensors.job import Job
from apr.tensors.options import Access


def commit_shards(
    output: Output, head: str, shards: Mapping[str, ShardLink], settings: FileSettings, *, sync: bool
) -> None:
    """Move in the staged `head` and its shards. `shards` maps each staged path to the head's link to it."""
    folder = os.path.dirname(output.path)
    moves = {head: output.path} | {staged: os.path.join(folder, link.name) for staged, link in shards.items()}

    def stage_interim_head(rename: Callable[[str], str]) -> str:
        path = f"{head}.interim"
        links = [link._replace(name=rename(link.name)) for link in shards.values()]
        _copy_head(head, path, links, settings, sync=sync)
        return path

    with output.committing():
        output.check_replaceable(moves.values())
        if os.path.isfile(output.path):
            old = permissions_of(output.path)
            for staged in moves:
                inherit_access(staged, old)
        switch_files(output, moves, sync=sync, stage_head=stage_interim_head)
        remove_old_shards(output, ())


@unwatched()
def _copy_head(
    head: str, path: str, links: Sequence[ShardLink], settings: FileSettings, *, sync: bool
) -> None:
    """Write a copy of a head that has other links, signed and encrypted as the original is."""
    with closing(LocalFile(head, mmap=False)) as storage, FileSink.create(path, sync=sync) as sink:
        block, file = open_head(storage, Access())
        if settings.signer and block.signature:
            block.signature.check(block.raw, [settings.signer.public_key])
        shards = [link._asdict() for link in links]
        rewrite(block, replace(file, key=settings.key), settings.signer, sink, Job(1), shards=shards)
