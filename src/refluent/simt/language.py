"""The names that kernels use. Apart from the dtypes, they mean something only inside a kernel."""

from refluent.compiler.dtypes import DType
from refluent.compiler.frontend.gradients import grad, value_and_grad
from refluent.compiler.frontend.intrinsics import Intrinsic
from refluent.compiler.frontend.objects import ScalarType
from refluent.compiler.ir import WARP

# Where a thread is.
grid = Intrinsic("simt.grid")
gridsize = Intrinsic("simt.gridsize")
threadIdx = Intrinsic("simt.threadIdx")
blockIdx = Intrinsic("simt.blockIdx")
blockDim = Intrinsic("simt.blockDim")
gridDim = Intrinsic("simt.gridDim")
laneid = Intrinsic("simt.laneid")
lanemask_lt = Intrinsic("simt.lanemask_lt")
warpsize = WARP

# Memory.
shared = Intrinsic("simt.shared")
local = Intrinsic("simt.local")
const = Intrinsic("simt.const")
atomic = Intrinsic("simt.atomic")
threadfence = Intrinsic("simt.threadfence")
threadfence_block = Intrinsic("simt.threadfence_block")
threadfence_system = Intrinsic("simt.threadfence_system")
ldca, ldcg, ldcs, ldcv, ldlu = (Intrinsic(f"simt.ld{x}") for x in ("ca", "cg", "cs", "cv", "lu"))
stcg, stcs, stwb, stwt = (Intrinsic(f"simt.st{x}") for x in ("cg", "cs", "wb", "wt"))

# Blocks and warps.
syncthreads = Intrinsic("simt.syncthreads")
syncthreads_count = Intrinsic("simt.syncthreads_count")
syncthreads_and = Intrinsic("simt.syncthreads_and")
syncthreads_or = Intrinsic("simt.syncthreads_or")
syncwarp = Intrinsic("simt.syncwarp")
shfl_sync = Intrinsic("simt.shfl_sync")
shfl_up_sync = Intrinsic("simt.shfl_up_sync")
shfl_down_sync = Intrinsic("simt.shfl_down_sync")
shfl_xor_sync = Intrinsic("simt.shfl_xor_sync")
ballot_sync = Intrinsic("simt.ballot_sync")
any_sync = Intrinsic("simt.any_sync")
all_sync = Intrinsic("simt.all_sync")
eq_sync = Intrinsic("simt.eq_sync")
match_any_sync = Intrinsic("simt.match_any_sync")
match_all_sync = Intrinsic("simt.match_all_sync")
activemask = Intrinsic("simt.activemask")
cg = Intrinsic("simt.cg")
nanosleep = Intrinsic("simt.nanosleep")

# Numbers.
detach = Intrinsic("simt.detach")
selp = Intrinsic("simt.selp")
fma = Intrinsic("simt.fma")
cbrt = Intrinsic("simt.cbrt")
rsqrt = Intrinsic("simt.rsqrt")
popc = Intrinsic("simt.popc")
clz = Intrinsic("simt.clz")
ffs = Intrinsic("simt.ffs")
brev = Intrinsic("simt.brev")
libdevice = Intrinsic("simt.libdevice")

# Small matrices.
polar = Intrinsic("simt.polar")
map_eigenvalues = Intrinsic("simt.map_eigenvalues")
map_singular_values = Intrinsic("simt.map_singular_values")
quaternion = Intrinsic("simt.quaternion")

# Types.
boolean = ScalarType(DType.BOOL)
int8 = ScalarType(DType.I8)
int16 = ScalarType(DType.I16)
int32 = ScalarType(DType.I32)
int64 = ScalarType(DType.I64)
uint8 = ScalarType(DType.U8)
uint16 = ScalarType(DType.U16)
uint32 = ScalarType(DType.U32)
uint64 = ScalarType(DType.U64)
float16 = ScalarType(DType.F16)
bfloat16 = ScalarType(DType.BF16)
float32 = ScalarType(DType.F32)
float64 = ScalarType(DType.F64)
void = ScalarType(None)

__all__ = [
    "activemask",
    "all_sync",
    "any_sync",
    "atomic",
    "ballot_sync",
    "bfloat16",
    "blockDim",
    "blockIdx",
    "boolean",
    "brev",
    "cbrt",
    "cg",
    "clz",
    "const",
    "detach",
    "eq_sync",
    "ffs",
    "float16",
    "float32",
    "float64",
    "fma",
    "grad",
    "grid",
    "gridDim",
    "gridsize",
    "int8",
    "int16",
    "int32",
    "int64",
    "laneid",
    "lanemask_lt",
    "ldca",
    "ldcg",
    "ldcs",
    "ldcv",
    "ldlu",
    "libdevice",
    "local",
    "map_eigenvalues",
    "map_singular_values",
    "match_all_sync",
    "match_any_sync",
    "nanosleep",
    "polar",
    "popc",
    "quaternion",
    "rsqrt",
    "selp",
    "shared",
    "shfl_down_sync",
    "shfl_sync",
    "shfl_up_sync",
    "shfl_xor_sync",
    "stcg",
    "stcs",
    "stwb",
    "stwt",
    "syncthreads",
    "syncthreads_and",
    "syncthreads_count",
    "syncthreads_or",
    "syncwarp",
    "threadIdx",
    "threadfence",
    "threadfence_block",
    "threadfence_system",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "void",
    "warpsize",
]
