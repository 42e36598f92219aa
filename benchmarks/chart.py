"""Draw the ratios as bars on a logarithmic scale, in one SVG file."""

from html import escape
from math import log10

LEFT, DECADE, ROW, TOP = 190, 230, 22, 56


def chart(ratios):
    """`ratios` maps each workload to the best peer's cost over crewrt's."""
    height, ticks = TOP + ROW * len(ratios) + 12, (1, 2, 5, 10, 20, 50, 100)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-size="14" font-weight="bold">The best peer costs this many times as much</text>',
    ]
    for tick in ticks:
        x = LEFT + DECADE * log10(tick)
        parts.append(f'<path d="M{x:.0f} {TOP - 6}V{height - 10}" stroke="#dde"/>')
        parts.append(f'<text x="{x:.0f}" y="{TOP - 12}" text-anchor="middle" fill="#667">{tick}x</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, width = TOP + ROW * row, max(DECADE * log10(ratio), 1)
        parts.append(f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="16" rx="2" fill="#4353d9"/>')
        parts.append(f'<text x="{LEFT + width + 6:.0f}" y="{y + 12}">{ratio:.1f}x</text>')
    return "\n".join([*parts, "</svg>\n"])
