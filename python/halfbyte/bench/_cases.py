"""What can be measured, and how cases are chosen by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from halfbyte._errors import ArgumentError
from halfbyte.bench import _attention, _experts, _image_step, _recurrence, _svdq, _vecquant
from halfbyte.bench._published import GPT_OSS_20B, QWEN35_27B, Published
from halfbyte.bench._rwkv_model import RWKV_0B4, RWKV_1B5, RWKV_7B, Rwkv


@dataclass(frozen=True)
class Matrix:
    """The weights of one product, and how the layer that holds them treats its input."""

    name: str
    out_features: int
    in_features: int
    bits: int = 4
    group_size: int = 128
    zero_points: bool = False
    act_order: bool = False
    activations: str = "auto"
    float_codes: bool = False  # FP8 in square blocks, NVFP4 in groups of 16, or MXFP4 in groups of 32.
    fp8_inputs: bool = False

    @property
    def bytes(self) -> int:
        """The least that a product must read: codes, scales and zero points, without padding."""
        groups = -(-self.in_features // self.group_size)
        if self.float_codes:
            scale_bytes = groups if self.bits == 4 else 4 * groups / self.group_size
            return int(self.out_features * (self.in_features * self.bits / 8 + scale_bytes))
        row_bits = self.in_features * self.bits + groups * (16 + self.bits * self.zero_points)
        return self.out_features * row_bits // 8


@dataclass(frozen=True)
class Decoder:
    """The sizes of a Llama-style model, named as in `DecoderConfig`."""

    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    layers: int
    vocabulary_size: int
    head_size: int = 128
    qk_norm: bool = False
    experts: int = 0
    top_k: int = 0

    def block(self) -> tuple[Matrix, ...]:
        """The four products of one block, with queries, keys and values fused, and gate and up."""
        return (
            Matrix("qkv", (self.query_heads + 2 * self.kv_heads) * self.head_size, self.hidden_size),
            Matrix("out", self.hidden_size, self.query_heads * self.head_size),
            Matrix("gate_up", 2 * self.intermediate_size, self.hidden_size),
            Matrix("down", self.hidden_size, self.intermediate_size),
        )


@dataclass(frozen=True)
class LinearCase:
    """The sum of some products at one number of rows, in microseconds."""

    family: str
    matrices: tuple[Matrix, ...]
    rows: int
    dtype: str = "float16"
    peers: tuple[str, ...] = ()
    headline: str | None = None  # The case that this one is a variant of.

    @property
    def name(self) -> str:
        return f"{self.family}.m{self.rows}"


@dataclass(frozen=True)
class ModelCase:
    """Whole steps of a model, in tokens per second."""

    name: str
    model: Decoder | Published | Rwkv
    sequences: int
    context: int
    prefill: bool = False  # Times the step that reads `context` tokens, not the steps that follow it.
    top_p: float = 1.0  # Below 1, decoding samples with it.
    activations: str = "auto"


@dataclass(frozen=True)
class ServeCase:
    """Output tokens a second through HTTP; or with `long_prompt`, the longest pause in milliseconds."""

    name: str
    model: Decoder | Rwkv
    clients: int = 1
    long_prompt: int = 0


@dataclass(frozen=True)
class LoadCase:
    """`halfbyte.load` of a GPTQ folder in a new process, in seconds."""

    name: str
    model: Decoder


# One call of an operator, in microseconds. Its `measure` checks and times halfbyte, in a worker, and returns
# `value`, any `baselines` by name, and any other facts. For an image model's step, `time_step` does that.
OperatorCase = (
    _attention.AttentionCase
    | _experts.ExpertsCase
    | _image_step.StepCase
    | _recurrence.DeltaCase
    | _svdq.SvdqCase
    | _vecquant.VecquantCase
)
Case = LinearCase | ModelCase | ServeCase | LoadCase | OperatorCase

LLAMA_8B = Decoder(4096, 14336, query_heads=32, kv_heads=8, layers=32, vocabulary_size=128256)
LLAMA_70B = Decoder(8192, 28672, query_heads=64, kv_heads=8, layers=80, vocabulary_size=128256)
QWEN_7B = Decoder(3584, 18944, query_heads=28, kv_heads=4, layers=28, vocabulary_size=152064)
QWEN3_MOE = Decoder(
    2048,
    768,
    query_heads=32,
    kv_heads=4,
    layers=48,
    vocabulary_size=151936,
    qk_norm=True,
    experts=128,
    top_k=8,
)

HEADLINE = "w4a16"
QUICK = {"cuda": ("w4a16.m1", "w4a16.m16"), "cpu": ("cpu.w4a8.m1", "cpu.w4a8.m16")}


def _float_blocks() -> Iterator[tuple[str, tuple[Matrix, ...]]]:
    for family, bits, group_size in (("fp8a16", 8, 128), ("mxfp4", 4, 32), ("nvfp4", 4, 16)):
        yield (
            family,
            tuple(
                replace(matrix, bits=bits, group_size=group_size, float_codes=True)
                for matrix in LLAMA_8B.block()
            ),
        )


def _gpu_cases() -> Iterator[Case]:
    block = LLAMA_8B.block()
    for rows in (1, 8, 16, 32, 64, 128, 256, 1024, 4096):
        # PyTorch's kernel is made for few rows, and would take most of the run with many.
        peers = ("cublas", "torch-int4", "humming") if rows <= 128 else ("cublas", "humming")
        yield LinearCase(HEADLINE, block, rows, peers=peers)

    variants = (
        ("bf16", block, "bfloat16"),
        ("zeros", tuple(replace(matrix, zero_points=True) for matrix in block), "float16"),
        ("g64", tuple(replace(matrix, group_size=64) for matrix in block), "float16"),
        ("g32", tuple(replace(matrix, group_size=32) for matrix in block), "float16"),
        ("actorder", tuple(replace(matrix, act_order=True) for matrix in block), "float16"),
    )
    for name, matrices, dtype in variants:
        for rows in (1, 16, 128, 1024):
            yield LinearCase(f"variant.{name}", matrices, rows, dtype, headline=f"{HEADLINE}.m{rows}")

    eight_bit = tuple(replace(matrix, bits=8) for matrix in block)
    for rows in (1, 16):
        yield LinearCase("w8a16", eight_bit, rows, peers=("cublas", "humming"))

    for family, matrices in _float_blocks():
        for rows in (1, 16, 128, 1024):
            yield LinearCase(family, matrices, rows, "bfloat16", peers=("cublas", "humming"))
    fp8 = tuple(replace(matrix, bits=8, float_codes=True, fp8_inputs=True) for matrix in block)
    for rows in (256, 1024, 4096):
        yield LinearCase("fp8a8", fp8, rows, "bfloat16", peers=("cublas",))

    for rows in (256, 2048):
        yield LinearCase(
            "w4a8",
            tuple(replace(matrix, activations="fp8") for matrix in block),
            rows,
            "bfloat16",
            peers=("cublas",),
        )

    for family, decoder in (("qwen7b", QWEN_7B), ("llama70b", LLAMA_70B)):
        for rows in (1, 3, 16, 24, 100, 700):
            yield LinearCase(family, decoder.block(), rows, peers=("cublas",))

    yield from _attention.gpu_cases()
    yield _vecquant.GPU_CASE
    yield from _svdq.gpu_cases()
    yield _image_step.GPU_CASE

    yield ModelCase("llama8b.decode.b1", LLAMA_8B, sequences=1, context=1024)
    yield ModelCase("llama8b.decode.b1.top_p", LLAMA_8B, sequences=1, context=1024, top_p=0.9)
    yield ModelCase("llama8b.decode.b32", LLAMA_8B, sequences=32, context=1024)
    for tokens in (2048, 32768):
        yield ModelCase(f"llama8b.prefill.1x{tokens}", LLAMA_8B, sequences=1, context=tokens, prefill=True)
    yield ModelCase("llama8b.fp8.prefill.1x2048", LLAMA_8B, 1, context=2048, prefill=True, activations="fp8")

    yield from _experts.gpu_cases()
    yield ModelCase("qwen3moe.decode.b1", QWEN3_MOE, sequences=1, context=1024)
    yield ModelCase("gptoss20b.decode.b1", GPT_OSS_20B, sequences=1, context=1024)
    yield ModelCase("qwen35_27b.decode.b1", QWEN35_27B, sequences=1, context=1024)
    yield ModelCase("qwen35_27b.prefill.1x4096", QWEN35_27B, sequences=1, context=4096, prefill=True)

    yield from _recurrence.gpu_cases()

    # A state has one size whatever it has read, so decoding needs no long prompt.
    for family, sizes in (("rwkv7", RWKV_7B), ("rwkv7.1b5", RWKV_1B5)):
        for sequences in (1, 16, 64, 256):
            yield ModelCase(f"{family}.fp16.b{sequences}", Rwkv(sizes), sequences, context=8)
        yield ModelCase(f"{family}.fp16.prefill.1x4096", Rwkv(sizes), 1, context=4096, prefill=True)
        for bits in (8, 4):
            yield ModelCase(f"{family}.int{bits}.b1", Rwkv(sizes, bits), 1, context=8)

    yield LoadCase("llama8b.load", LLAMA_8B)
    for clients in (32, 128):
        yield ServeCase(f"serve.llama8b.c{clients}", LLAMA_8B, clients)
    yield ServeCase("serve.llama8b.pause", LLAMA_8B, long_prompt=32768)
    yield ServeCase("serve.rwkv7.c128", Rwkv(RWKV_7B), clients=128)


def _cpu_cases() -> Iterator[Case]:
    for family, activations, sizes in (("cpu.w4a8", "int8", (1, 4, 16, 64)), ("cpu.w4a32", "float", (1, 16))):
        matrices = tuple(replace(matrix, activations=activations) for matrix in LLAMA_8B.block())
        for rows in sizes:
            yield LinearCase(family, matrices, rows, "float32")
    for family, matrices in _float_blocks():
        activations = "float" if family == "fp8a16" else "int8"
        matrices = tuple(replace(matrix, activations=activations) for matrix in matrices)
        for rows in (1, 16):
            yield LinearCase(f"cpu.{family.removesuffix('a16')}", matrices, rows, "float32")
    yield from _attention.cpu_cases()
    yield _vecquant.CPU_CASE
    yield from _svdq.cpu_cases()

    for weights, bits in (("fp16", 0), ("int8", 8)):
        family, model = f"cpu.rwkv7.0b4.{weights}", Rwkv(RWKV_0B4, bits)
        yield ModelCase(f"{family}.b1", model, 1, context=8)
        yield ModelCase(f"{family}.prefill.1x64", model, 1, context=64, prefill=True)


def select(kind: str, prefixes: Sequence[str] = ()) -> list[Case]:
    """The cases of a kind of device ("cpu" or "cuda"), those that share weights next to each other.

    A whole name selects one case, anything else all that start with it. A variant brings its headline case.
    """
    cases = {case.name: case for case in (_gpu_cases() if kind == "cuda" else _cpu_cases())}
    chosen: set[str | None] = set()
    for prefix in prefixes or [""]:
        names = [prefix] if prefix in cases else [name for name in cases if name.startswith(prefix)]
        if not names:
            families = ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in cases))
            raise ArgumentError(f"case: expected the start of a {kind} case ({families}), found {prefix!r}")
        chosen.update(names)
    chosen |= {
        case.headline for case in cases.values() if case.name in chosen and isinstance(case, LinearCase)
    }
    return [case for name, case in cases.items() if name in chosen]
