"""Pictures of a pipeline's timeline, one row a rank: as SVG, and as text."""

from megatron_pp.parallel.schedule.pipeline_schedules import Timeline, duration, idle_share, turns

_KINDS = {
    "F": ("forward", "#8ab4f8"),
    "B": ("backward", "#f6ae7b"),
    "I": ("input gradient", "#fdd663"),
    "W": ("weight gradient", "#81c995"),
}
_WIDTH, _ROW, _LEFT, _TOP = 1200, 34, 130, 56


def as_svg(timeline: Timeline, title: str) -> str:
    """Times are seconds. A box shows its stage and micro-batch. Those of a pair lie one above the other."""
    zero, total = min(row[0].start for row in timeline), duration(timeline)
    shapes = [f'<text x="8" y="20">{title}: {total:.3g} s, {idle_share(timeline):.1%} idle</text>']
    for index, (name, colour) in enumerate(_KINDS.values()):
        x: float = _LEFT + 140 * index
        shapes.append(f'<rect x="{x}" y="32" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 18}" y="43">{name}</text>')
    for rank, row in enumerate(timeline):
        y, busy = _TOP + rank * _ROW, sum(span.end - span.start for span in row)
        shapes.append(f'<text x="8" y="{y + 19}">rank {rank}, {1 - busy / total:.0%} idle</text>')
        for turn in turns(row):
            seconds, height = turn[-1].end - turn[0].start, (_ROW - 4) // len(turn)
            x, width = _LEFT + _WIDTH * (turn[0].start - zero) / total, _WIDTH * seconds / total
            for index, ((kind, stage, micro_batch), _, _) in enumerate(turn):
                (name, colour), top = _KINDS[kind], y + index * height
                shapes.append(
                    f'<rect x="{x:.1f}" y="{top}" width="{width:.1f}" height="{height}" fill="{colour}" stroke="white">'
                    f"<title>{name}, stage {stage}, micro-batch {micro_batch}: {1000 * seconds:.1f} ms</title></rect>"
                )
                if width > 28:
                    shapes.append(f'<text x="{x + 3:.1f}" y="{top + height // 2 + 4}">{stage}:{micro_batch}</text>')
    size = f'width="{_LEFT + _WIDTH + 10}" height="{_TOP + len(timeline) * _ROW + 6}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def as_text(timeline: Timeline, columns: int) -> list[str]:
    """Capitals for even micro-batches, small letters for odd ones, and dots for idle time."""
    zero, step = min(row[0].start for row in timeline), duration(timeline) / columns
    lines = []
    for rank, row in enumerate(timeline):
        cells = ["."] * columns
        for (kind, _, micro_batch), start, end in row:
            for column in range(round((start - zero) / step), round((end - zero) / step)):
                cells[column] = kind.lower() if micro_batch % 2 else kind
        lines.append(f"rank {rank:<3}{''.join(cells)}")
    return lines
