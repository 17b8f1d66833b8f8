"""Loops over the rows of `rows`, which all threads read, with a vector for each thread."""

from support.random_kernels.expressions import BLOCK
from support.random_kernels.program import Argument
from support.random_kernels.statements import under


class Blending:
    """A part of the kernel's generator. Its loops are those of attention and of compositing."""

    def draw_rows(self):
        self.width = self.pick(4, 5, 8, 8, 9, 16)
        return [Argument("rows", (self.between(9, 11), self.width), active=self.chance(0.9))]

    def blend(self, scope):
        if scope.trips > 2 or scope.function:
            return None
        mine, total, step = self.fresh("own"), self.fresh("total"), self.fresh("j")
        target, each = self.pick(*scope.floats), f"for lane in range({self.width}):"
        inner = scope.counting(step, BLOCK, 9)
        start = [f"{name} = simt.local.array({self.width}, REAL)" for name in (mine, total)]
        start += under(
            each,
            [
                f"{mine}[lane] = math.sin({target} + lane + i)",
                f"{total}[lane] = {self.pick('0.0', f'0.3 * {mine}[lane]')}",
            ],
        )
        element, row = f"{total}[lane]", f"rows[{self.pick(step, f'-1 - {step}')}, lane]"
        update = self.pick(
            [f"{element} = {element} * old + new * {row}"],
            [f"{element} *= old", f"{element} += {row} * new"],
            [f"{element} = ({element} + {row}) * old"],
            [f"{element} += new * {row}"],
            [f"{element} = {element} * old + {row} if score > -0.3 else {element}"],
            [f"{element} = {element} * old + new * {row} * (lane % 3)"],
            [f"{element} = {element} * old + 0.1 * {total}[lane - 1]"],
        )
        update = under(each, update)
        if self.chance(0.4):
            update = under(f"if {self.pick('score < 0.4', self.condition(inner))}:", update)
        scoring = "for lane in range(3 + i % 3):" if self.width == 5 else each
        body = [
            "score = 0.0",
            *under(scoring, [f"score += {mine}[lane] * rows[{step}, lane]"]),
            "old, new = 0.5 + 0.3 * math.sin(score), 0.3 * math.sin(score + 1)",
        ]
        if self.width in (4, 9):
            start.append(f"{mine}_scores = simt.local.array(4, REAL)")
            body += self.two_passes(f"{mine}_scores", mine, step)
        options = [
            (0.25, under(f"if ({step} * 3 + i) % 7 == 6:", [self.pick("break", "continue")])),
            (0.15, [f"{target} += 0.05 * {total}[1]"]),
            (0.2, [f"{target} = {target} * old + new"]),
        ]
        parts = [update, *(lines for chance, lines in options if self.chance(chance))]
        body += [line for part in self.random.sample(parts, len(parts)) for line in part]
        count = self.pick(9, "rows.shape[0]", "rows.shape[0]", "i % 10")
        finish = under(each, [f"{target} += 0.1 * math.sin({element} + lane)"])
        return [*start, *under(f"for {step} in range({count}):", body), *finish]

    def two_passes(self, scores, mine, step):
        """The second pass reads what the first has just stored, or older elements too."""
        stored = f"4 - {step} * (i + 1) % 4"
        fill = [f"{scores}[lane] = math.sin(score * {mine}[lane])"]
        read = [f"new += 0.1 * {scores}[lane] * math.sin({scores}[lane] + rows[{step}, lane])"]
        return [
            *under(f"for lane in range({stored}):", fill),
            *under(f"for lane in range({self.pick(stored, stored, 4, '3 + i % 2')}):", read),
        ]
