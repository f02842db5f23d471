"""The README's bar chart, as SVG."""

from html import escape

_ROW, _LABELS, _BARS, _TOP = 34, 330, 330, 12


def bar_chart(rows):
    """`rows` are (title, peer, ratio). The bars share one linear scale, with the peer at 1."""
    unit, height = _BARS / max(ratio for _, _, ratio in rows), 2 * _TOP + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _BARS + 70}" height="{height}" '
        'font-family="sans-serif" font-size="13" role="img"><title>How many times faster apr is</title>',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
    ]
    for index, (title, peer, ratio) in enumerate(rows):
        top, width = _TOP + _ROW * index, ratio * unit
        parts += [
            f'<text x="{_LABELS - 10}" y="{top + 14}" text-anchor="end">{escape(title)}</text>',
            f'<text x="{_LABELS - 10}" y="{top + 27}" text-anchor="end" fill="#656d76" font-size="11">'
            f"against {escape(peer)}</text>",
            f'<rect x="{_LABELS}" y="{top + 4}" width="{width:.1f}" height="15" fill="#0969da"/>',
            f'<rect x="{_LABELS}" y="{top + 20}" width="{unit:.1f}" height="7" fill="#afb8c1"/>',
            f'<text x="{_LABELS + width + 6:.1f}" y="{top + 16}" fill="#1f2328">{ratio:.1f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
