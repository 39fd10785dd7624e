"""The figures that decide a verdict, a blame or a cause, each with its reason. docs/tolerances.md shows them at work.

A backend's own rounding stands in its `Arithmetic`. Limits on how long a search goes on stand beside that search.
"""

ROUNDING_DB = 80.0
"""Two float32 results that agree this well differ only as another order of sums would make them."""
ROUNDING_ERROR = 10 ** (-ROUNDING_DB / 20)
"""The same as a relative error."""
NARROW_ROUNDING_DB = {"float16": 40.0, "bfloat16": 25.0}
"""The same for narrower floats: about 20 dB below one rounding, since a model has many."""
SAME_GRAPH_DB = 100.0
"""Two exports of an unchanged model run the same kernels in the same order, so they agree better than rounding."""
HARMLESS_REWRITE_DB = 60.0
"""Quantizers rewrite on purpose, say to give a mask a finite value. Beside 8-bit noise, this much is lost anyway."""
NEVER_ROUNDING_DB = 40.0
"""An exported graph that is 1% off its model is reported, however much the model magnifies rounding."""
JITTER_MARGIN_DB = 20.0
"""A kernel's sums are off by several last bits, while a jittered run moves each result by about one."""

ROUNDINGS = 4
"""The multiple of one rounding that a step of a kernel may be off by. Some kernels truncate, and round twice."""
KERNEL_ERROR = 2**-13
"""The least relative error allowed for a result. Float32 kernels approximate functions to about 14 bits."""
USUAL_SIZE = 4.0
"""That share is of an element plus the mean size of those up to this. A mask or an outlier widens no other's limit."""
MOST_LOST_IN_A_SUM = 0.125
"""What 4,096 terms may lose in half precision. A kernel whose sums are rounded worse than that is at fault."""
LEAST_BIAS = 0.8
"""In LSB. A smaller bias is no finding, however many samples show it: truncating in place of rounding gives 0.5."""
TYPICAL_SHARE = 0.15
"""The floor lies 6.5 standard deviations out, where noise almost never goes. So one deviation is this share of it."""

ABOUT_EQUAL_DB = 3.0
"""Twice the noise power. Two errors nearer than this count as one size."""
CLEARLY_BETTER_DB = 6.0
"""Half the error, or one bit: the least gain that counts as the effect of an experiment."""
PREDICTS_DB = 10.0
"""A hypothesis must be this much closer to the wrong tensor than the right result is. Hundreds are tried."""
MOST_MISPREDICTED = 0.002
"""The share of elements that it may miss: at a rounding boundary or a tie, either side is right."""
DECISIVE_DB = 20.0
"""A tenth of the error. It is asked where nothing else checks the claim: naming a pass, or blaming memory reuse."""
CONVINCING_DB = 15.0
"""However low the user's limit is, a poorer match than this explains no wrong output."""
FEWEST_VALUES = 8
"""With fewer values, some scale or order of axes fits by chance."""

FAR_LARGER = 16.0
"""Beside values this much larger, an output's own SQNR is 24 dB too kind to the rest, which is then judged apart."""
WITHOUT_OUTLIERS_DB = 20.0
"""The most that is asked of an output without its outliers. A higher limit of the user's is meant for the whole."""
SMALL_CHANNEL_DB = 10.0
"""The same for a small channel. It has few values and may matter little, so only its loss is reported."""
PART_MARGIN_DB = 30.0
"""Under a limit that is this much higher still, as for a float program, the limit of a part rises with it."""
SHIPPED_DB = {8: 30.0, 16: 40.0, 32: 60.0}
"""By the bits of its numbers: how closely a delegate agrees with its watched twin, where both only round."""
PROGRAM_DB = {"fp32": 60.0, "fp16": 30.0}
"""What is asked of a program that does not quantize: rounding, after a deep model has magnified it."""

ALL_WATCHED = 16
"""Up to so many samples are all watched and replayed. Of more, all outputs are judged, and some samples are watched."""
STANDS_OUT = 6.0
"""In median deviations from the median, which is four standard ones: an output that much worse is looked into."""
ENOUGH_ELEMENTS = 16_000_000
"""Ordinary samples are watched until their tensors add up to this. One image in a ResNet has a third of it."""

SQUEEZED = 0.25
"""A tensor that uses less than this share of its scale's range loses two bits or more."""
LARGEST_COMPARED_SEGMENT = 4
"""A backend fuses about this many: convolution, batch norm, sum and clamp. In a longer segment a fault can hide."""
LEAST_COMPARED = 0.9
"""The share of operators that a complete check compares. Every backend fuses a few beyond recognition."""
MAX_KL = 0.1
"""A language model's default goal. Good 4-bit builds of large models lose 0.03 to 0.07, and 8-bit ones under 0.01."""
EXPLAINED_SHARE = 1 / 3
"""A simulation explains the target's divergence on the same tokens if it gives this much of it."""
COLLAPSED_BY = 0.1
"""An agreement or an accuracy that lies this far below PyTorch's needs a goal, even where no SQNR is too low."""

SNIPPET_SLACK_DB = 1.0
"""The lines of a fix may leave this much less than its recipe: a backend's options round in other places."""

DB_PER_BIT = 6.02
BELOW_FULL_SCALE_DB = 8.0
"""What a layer keeps less than its weights' bits would give, since the largest of a few thousand sets their scale."""
COARSE_LAYER_DB = 8.0
"""A layer that keeps this much less still has lost more than its bits explain."""
