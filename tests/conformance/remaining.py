"""The node cases that aionn does not pass, each with its verdict and its cause."""

from tests.conformance.verdicts import Verdict

_BY_CAUSE = [
    (
        Verdict.RANDOM,
        "The case records one draw of NumPy's generator, and the op is free to use another.",
        [
            *(f"bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")),
            *(f"training_dropout{kind}" for kind in ("", "_mask", "_default", "_default_mask")),
        ],
    ),
    (
        Verdict.ROUNDING,
        "The case allows no absolute error in log(1 + tiny), which ONNX Runtime rounds to zero.",
        [
            *(
                f"logsoftmax_small_log_probability_float{bits}_axis_{axis}{form}"
                for bits in (32, 64)
                for axis in (0, 1, -1)
                for form in ("", "_expanded", "_expanded_ver18")
            ),
            *(
                f"sce_small_loss_float{bits}_{reduction}{form}"
                for bits in (32, 64)
                for reduction in ("none", "sum", "mean")
                for form in ("", "_expanded")
            ),
        ],
    ),
    (
        Verdict.ROUNDING,
        "ONNX Runtime transforms in float32, so bins that are zero get the noise of the large ones.",
        [
            *(
                f"dft{kind}{opset}"
                for kind in ("", "_axis", "_inverse", "_rfft", "_irfft")
                for opset in ("", "_opset19")
            ),
            "stft",
            "stft_with_window",
        ],
    ),
    (
        Verdict.ROUNDING,
        "One float16 result is off by its last bits.",
        ["attention_4d_causal_fp16"],
    ),
    (
        Verdict.ROUNDING,
        "The expansion computes 1 + tanh(x) near -1, which magnifies the last bit of ONNX Runtime's Tanh.",
        ["geglu_tanh_expanded"],
    ),
]

REMAINING = {f"test_{name}": verdict for verdict, _cause, names in _BY_CAUSE for name in names}
