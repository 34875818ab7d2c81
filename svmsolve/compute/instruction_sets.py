"""The x86-64 microarchitecture levels of the machine code in a wheel, and which one this host uses."""

from functools import cache
from pathlib import Path

from numba.core.registry import cpu_target

SHIPPED_DIRECTORY = (
    Path(__file__).parents[1] / "machine_code"
)  # one subdirectory per level; the build adds it

AVX2_LEVEL = "x86-64-v3"
AVX512_LEVEL = "x86-64-v4"

# The levels of the x86-64 psABI, in LLVM's names and in order of preference.
_V2_FEATURES = {"cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "cx16", "sahf", "popcnt", "sse3", "ssse3"}
_V3_FEATURES = {"sse4.1", "sse4.2", "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4_FEATURES = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
REQUIRED_FEATURES = {
    AVX512_LEVEL: _V2_FEATURES | _V3_FEATURES | _V4_FEATURES,
    AVX2_LEVEL: _V2_FEATURES | _V3_FEATURES,
}


def get_native_target() -> tuple[str, str, str]:
    """The triple, processor name and features that numba compiles for. NUMBA_CPU_* can override them."""
    triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, processor, features


def list_supported_levels() -> list[str]:
    """LLVM reports a feature only if the operating system also saves its registers."""
    _, _, features = get_native_target()
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return [level for level, required in REQUIRED_FEATURES.items() if required <= enabled]


@cache
def find_shipped_level() -> str | None:
    """The best level that is installed and that this processor can run."""
    return next((level for level in list_supported_levels() if (SHIPPED_DIRECTORY / level).is_dir()), None)


@cache
def has_avx512() -> bool:
    """Whether the compiled loops use AVX-512. Shipped code for a lower level does not, on any processor."""
    return AVX512_LEVEL in list_supported_levels() and find_shipped_level() != AVX2_LEVEL
