"""Runs on the CPU the passes that only GPUs get."""

from unittest import mock

from refluent.compiler import pipeline
from refluent.compiler.capabilities import GPU
from refluent.compiler.passes.exchanges import use_exchanges
from refluent.compiler.passes.flatten import flatten
from refluent.compiler.passes.optimise import has_loops
from refluent.compiler.passes.rewrite import Rewriter
from refluent.compiler.passes.versioning import version_whole


class _WithoutOpaque(Rewriter):
    """The CPU's back end has no such operation."""

    def rewrite(self, op):
        return self.all_new(op.operands) if op.name == "opaque" else super().rewrite(op)


def lower_as_for_a_gpu(function, target, _, *options):
    def finish(function):
        function = (
            use_exchanges(function) if has_loops(function) else version_whole(function, target)
        )
        return flatten(_WithoutOpaque().run(function))

    arranged = pipeline.arrange_accesses(function, GPU, True)
    with mock.patch.object(pipeline, "flatten", finish):
        return pipeline.lower(arranged, target, False, *options)
