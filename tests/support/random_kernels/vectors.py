"""Random statements on small vectors and matrices, whose entries stay of moderate size."""

from support.random_kernels.statements import under


class Vectors:
    def vectors(self, scope):
        """Makes a vector, changes it in place, in a branch or in a loop, and reduces it."""
        name, counter = self.fresh("u"), self.fresh("c")
        lines = [f"{name} = {self.vector(scope)} * {self.gentle(scope)}"]

        def changed():
            return [f"{name} = {self.vector(scope, 1, name)} * 0.3 + {self.vector(scope, 0)}"]

        for _ in range(self.between(0, 2)):
            lines += self.pick(
                lambda: [f"{name}[{self.index(scope, 3)}] += {self.bounded(scope)}"],
                lambda: [f"{name}[1:] *= {self.gentle(scope)}"],
                lambda: [f"{name} -= {self.vector(scope, 1)}"],
                lambda: under(f"if {self.condition(scope)}:", changed()),
                lambda: under(f"for {counter} in range({self.integer(scope)} % 3):", changed()),
            )
        number = self.pick(
            f"np.sum({name})",
            f"{name}[{self.index(scope, 3)}]",
            f"({name} @ {self.vector(scope, 1)})",
            f"np.trace(np.outer({name}, {self.vector(scope, 0)}) @ {self.matrix(scope, 1)})",
            f"np.linalg.det({self.matrix(scope, 1)} + np.outer({name}, {self.vector(scope, 0)}))",
            f"np.linalg.norm({name} * {name} + 0.5)",
            f"sum([math.sin(entry) for entry in {name}])",
        )
        return [*lines, f"{self.pick(*scope.floats)} = math.tanh({number} * 0.5)"]

    def vector(self, scope, depth=2, including=None):
        if including:
            return self.pick(
                f"({self.matrix(scope, 0)} @ {including})",
                f"np.cross({including}, {self.vector(scope, 0)})",
                f"{including}[::-1]",
            )
        if depth == 0:
            return self.pick(
                lambda: f"m[{self.index(scope, 'm.shape[0]')}]",
                lambda: f"m[:3, {self.index(scope, 3)}]",
                lambda: f"np.array([{', '.join(self.bounded(scope, 0) for _ in range(3))}])",
            )

        def sub():
            return self.vector(scope, depth - 1)

        return self.pick(
            lambda: f"({sub()} {self.pick('+', '-', '*')} {sub()})",
            lambda: f"({sub()} / (1.5 + {sub()} ** 2))",
            lambda: f"np.cross({sub()}, {sub()})",
            lambda: f"({self.matrix(scope, depth - 1)} @ {sub()})",
            lambda: f"({sub()} @ {self.matrix(scope, depth - 1)})",
            lambda: f"{self.matrix(scope, depth - 1)}.sum(axis={self.between(-1, 1)})",
            lambda: f"np.linalg.solve({self.matrix(scope, 0)} + 4 * np.eye(3)[::-1], {sub()})",
        )

    def matrix(self, scope, depth):
        if depth == 0:
            rows = self.pick("m[:3]", "m[-3:].T", "m[1:7:2]")
            return self.pick(rows, f"np.outer({self.vector(scope, 0)}, {self.vector(scope, 0)})")
        a, b = self.matrix(scope, depth - 1), self.matrix(scope, depth - 1)
        return self.pick(f"({a} @ {b}.T)", f"({a} - {b})", f"({a} * {self.vector(scope, 0)})")
