"""The `apr sign` command."""

from contextlib import closing

import click

from apr.cli.output import say, say_json
from apr.cli.reading import EXISTING_FILE, Reading, json_flag, reading_flags
from apr.container.edit import edit_streamed
from apr.container.plain import edit_plain
from apr.errors import UnsupportedError
from apr.security.keys import SigningKey
from apr.storage.output import Output


@click.command(short_help="Sign an .apr file in place.")
@click.argument("path", type=EXISTING_FILE)
@click.option("--key", metavar="KEY", required=True, type=EXISTING_FILE, help="The private signing key.")
@reading_flags
@json_flag
def sign(path: str, *, key: str, reading: Reading, as_json: bool) -> None:
    """Sign an .apr file, in place of any signature that it has. Its chunks are checked, and copied as stored.

    An encrypted file needs its key, and keeps its recipients. In a sharded model, only the head changes.
    """
    signer = SigningKey.load(key)
    output = Output.for_edit(path)
    source, access = reading.open(path, needs_key=True)
    with closing(source):
        if source.format not in ("streamed", "plain"):
            raise UnsupportedError(
                f"{path}: {source.format} cannot hold a signature; "
                "use 'apr convert --sign' to write an .apr file, or 'apr release --sign' for GGUF files"
            )
        if source.envelope.shards:
            source.verify(access.job)  # The edit reads only the head.
        (edit_streamed if source.format == "streamed" else edit_plain)(output, access, signer=signer)
    if as_json:
        say_json({"name": path, "signer": signer.public_key.fingerprint})
    else:
        say(f"{path}: signed by {signer.public_key.fingerprint}")
