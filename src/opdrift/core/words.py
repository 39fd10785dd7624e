"""The wording that every kind of report shares."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import PurePath

from opdrift.core.report import (
    FAILURES,
    MAX_SQNR,
    RANDOM,
    Deviation,
    Finding,
    Gap,
    Harm,
    HarmedBy,
    Limit,
    Measure,
    NodeId,
    Operator,
    Report,
    ScaleCost,
    Sensitivity,
    Source,
    Stage,
    Step,
    gaps,
    outputs_only,
)
from opdrift.core.thresholds import ABOUT_EQUAL_DB

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MOST_PLACES = 6
_MOST_PARTS = 4
_STATISTICS = {
    "element": "up to {}",
    "bias": "{} in one direction",
    "scale": "{} in scale",
    "total": "{} at an average element",
}
_MOST_ZEROS = 6

COSINE = "cosine similarity"
KL, KL_TAIL = "KL divergence", "KL divergence at the 99th percentile"
TOP_TOKEN, PERPLEXITY = "top-token agreement", "perplexity"
OF_PREDICTIONS = (KL, KL_TAIL, TOP_TOKEN, PERPLEXITY)

TERMS = {
    "SQNR": "The signal against the error, in decibels (dB). Higher is better: at 20 dB the error is a tenth of the "
    "signal, at 40 dB a hundredth, and at 0 dB it is as large as the signal.",
    "LSB": "One step of a quantized tensor. An 8-bit tensor has 256 steps, and rounding can cost one or two.",
}
STAGE_MEANINGS: dict[Stage, str] = {
    "export": "torch.export turns the model into a graph",
    "prepare": "the quantizer rewrites that graph, still in float",
    "quantize": "weights and activations are rounded to integers",
    "backend": "the vendor's compiler and kernels compute it",
    "runtime": "ExecuTorch runs the finished .pte file",
}


def printable(text: str) -> str:
    """Names and source lines come from anywhere, and must not steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def decibels(sqnr: float) -> str:
    return "exact" if sqnr >= MAX_SQNR else "no signal" if sqnr <= -MAX_SQNR else f"{sqnr:.1f} dB"


def place(source: Source | None) -> str:
    return f"{PurePath(source.file).name}:{source.line}" if source else ""


def name(node: NodeId) -> str:
    return node.id if node.method == "forward" else f"{node.method}/{node.id}"


def error(deviation: Deviation | None) -> str:
    if deviation is None:
        return ""
    if deviation.error is None:
        return "not finite"
    if deviation.unit == "relative":
        return percent(deviation.error)
    return f"{deviation.error:g}" + " LSB" * (deviation.unit == "LSB")


def percent(share: float) -> str:
    """Three digits, written out unless that would take a row of zeros."""
    rounded = Decimal(f"{100 * share:.3g}")
    return f"{rounded:f}%" if abs(rounded.adjusted()) <= _MOST_ZEROS else f"{rounded:.2e}%"


def off_by(deviation: Deviation) -> str:
    if deviation.error is None:
        return "Differs from the reference, on the same inputs, without bound."
    amount, explained = _STATISTICS[deviation.statistic].format(error(deviation)), deviation.tolerance or 0
    limit = percent(explained) if deviation.unit == "relative" else f"{explained:g}"
    return f"Off by {amount} on its own inputs (rounding explains {limit})."


def tolerance(deviation: Deviation | None) -> str:
    if deviation is None or deviation.tolerance is None:
        return ""
    return error(Deviation(deviation.unit, deviation.tolerance, 0))


def runs_on(operator: Operator) -> str:
    """Only what `on_cpu` counts is said to be on the CPU. A lowering can also leave nothing of an operator."""
    if not operator.partitions:
        return "CPU" if operator.on_cpu else "optimized away"
    return ", ".join(f"partition {index}" for index in operator.partitions) + ", in part CPU" * operator.on_cpu


def precision(report: Report) -> str:
    return report.dtype or report.recipe.precision


def outcome(verdict: str, complete: bool) -> str:
    """The word that a report opens with."""
    return "incomplete" if verdict == "clean" and not complete else verdict


def headline(report: Report) -> str:
    """What follows that word."""
    failed = [finding for finding in report.findings if finding.cause in FAILURES]
    if failed or not report.outputs:
        stage = next((finding.stage for finding in (*failed, *report.findings)), "export")
        return f"stopped at the {stage} stage for {report.recipe.target}, {precision(report)}"
    compared = [output for output in report.outputs if output.unlike != RANDOM]
    if not compared:
        return "every output is random by design, so none could be judged as a whole"
    some = len(compared) < len(report.outputs)
    worst = min(compared, key=lambda output: output.sqnr_db)
    output = f"output {worst.index}{_of(worst.method)}"
    exported_wrongly = any(finding.stage == "export" for finding in report.findings)
    if worst.sqnr_db >= MAX_SQNR and report.findings:
        unseen = "the exported graph is unlike the model" if exported_wrongly else _found(report)
        return f"{unseen}{', and the lowering adds no error' if exported_wrongly else ', not seen in these outputs'}"
    if worst.sqnr_db >= MAX_SQNR:
        text = f"every output{' that is not random' * some} equals the exported graph's in PyTorch"
    elif worst.sqnr_db <= -MAX_SQNR:
        text = f"{output}: {worst.unlike or 'no signal left, or NaN or infinity on one side only'}"
    else:
        text = f"{output}: SQNR {decibels(worst.sqnr_db)} against PyTorch"
    if report.samples > 1 and worst.worst_sample is not None and worst.sqnr_db < MAX_SQNR:
        text += f" at worst, on {'step' if report.steps else 'sample'} {worst.worst_sample}"
    own = worst.quantized_sqnr_db
    if own is not None and abs(own) < MAX_SQNR and (report.findings or abs(own - worst.sqnr_db) >= ABOUT_EQUAL_DB):
        text += f"; the quantized graph in PyTorch keeps {decibels(own)}"
    if exported_wrongly:
        text = f"the exported graph is unlike the model; from there on, {text}"
    if report.fix and not report.fix.fits:
        text = f"no build fits --max-size; {text}"
    for each in (each.measure for each in report.goal if each.measure.name == KL):
        text = f"{KL} {each.target:.3g} over {counted(each.count, 'prediction')}; {text}"
    if report.goal:
        text = f"the goal is {'met' if all(each.met for each in report.goal) else 'missed'}; {text}"
    looks_right = all(each.met for each in report.goal) if report.goal else worst.sqnr_db >= report.tolerances.min_sqnr
    if report.findings and looks_right and (report.goal or not exported_wrongly):
        text = f"{_found(report)}; {text}"
    if report.verdict == "clean" and not report.complete:
        text = f"{' and '.join(gap.reason for gap in gaps(report))}. In what ran, {text}"
    return text


def _found(report: Report) -> str:
    stages = list(dict.fromkeys(finding.stage for finding in report.findings))
    return f"{counted(len(report.findings), 'finding')} at the {' and '.join(stages)} stage{'s' if stages[1:] else ''}"


def title(finding: Finding) -> str:
    others = f" and {counted(len(finding.nodes) - 1, 'more operator')}" if len(finding.nodes) > 1 else ""
    module = f"  in {finding.module}" if finding.module else ""
    where = f"{module}{_of(finding.nodes[0].method) if finding.nodes else ''}"
    where += f", and {counted(len(finding.instances) - 1, 'more place')}" if finding.instances else ""
    elsewhere = "no operator" if finding.source else "the model as a whole" if finding.cause == "goal" else ""
    return f"{finding.op}{others}{where}" if finding.op else elsewhere or "not located"


def _of(method: str) -> str:
    return "" if method == "forward" else f" of the method {method}"


def details(finding: Finding) -> list[str]:
    """The sentences under a finding's source lines."""
    cause = [f"Cause: {finding.cause}."] if finding.cause else []
    reproducer = [f"Reproducer: {finding.reproducer}"] if finding.reproducer else []
    return [finding.summary, *cause, *explanation(finding), *reproducer]


def explanation(finding: Finding) -> list[str]:
    lines = [] if finding.step is None else [f"It first shows at step {finding.step}."]
    lines += finding.evidence
    if others := [each.module or each.nodes[0].id for each in finding.instances[1:]]:
        more = f" and {len(others) - _MOST_PLACES} more" if others[_MOST_PLACES:] else ""
        lines.append(f"The same call is wrong too in {', '.join(others[:_MOST_PLACES])}{more}.")
    return [*lines, *faulty_pass(finding)]


def faulty_pass(finding: Finding) -> list[str]:
    if not finding.faulty_pass:
        return []
    named = finding.faulty_pass + (f" ({place(finding.pass_source)})" if finding.pass_source else "")
    failed = finding.cause in FAILURES
    return [
        f"It fails inside the pass {named}." if failed else f"The graph is right before {named} and wrong after it."
    ]


def shares(counts: Mapping[str, int]) -> str:
    """Such as `90.0% 8-bit, 10.0% float`."""
    return ", ".join(f"{count / sum(counts.values()):.1%} {width}" for width, count in counts.items() if count)


def size(count: float) -> str:
    unit, steps = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)) if count >= pair[1]), ("B", 1))
    return f"{count / steps:.{int(steps > 1)}f} {unit}"


def estimate(metric: str, value: float) -> str:
    """One of `Operator.metrics`."""
    return size(value) if metric.endswith("_bytes") else f"{value:,.0f}"


def scale_cost(scale: ScaleCost) -> str:
    return "~" * (not scale.simulated) + decibels(scale.sqnr_db)


def scale_kind(scale: ScaleCost) -> str:
    return "weight" if scale.weight else scale.input or "activation"


def scale_range(scale: ScaleCost) -> str:
    return "{:g} to {:g}".format(*scale.range) if scale.range else "dynamic"


def weights_and_activations(found: Sensitivity) -> str:
    samples = f"On average over {found.samples} samples" if found.samples > 1 else "On one sample"
    return (
        f"{samples}, {found.subject[:1].lower()}{found.subject[1:]} keeps {decibels(found.sqnr_db)} in the simulation: "
        f"{decibels(found.weights_sqnr_db)} with only the weights quantized, "
        f"and {decibels(found.activations_sqnr_db)} with only the activations."
    )


def by_kind(parts: Iterable[HarmedBy]) -> list[HarmedBy]:
    """The parts of each kind as one, the most harmful first. Its bits are the fewest of any."""
    kinds: dict[str, HarmedBy] = {}
    for part in parts:
        sum_ = kinds.get(part.kind, HarmedBy(part.kind, 0, part.simulated, 0, part.bits))
        kinds[part.kind] = replace(
            sum_, kl=sum_.kl + part.kl, bytes=sum_.bytes + part.bytes, bits=min(sum_.bits, part.bits)
        )
    return sorted(kinds.values(), key=lambda part: -part.kl)


def divergence(part: HarmedBy) -> str:
    return f"{'' if part.simulated else '~'}{Decimal(f'{part.kl:.2g}'):f}"


def harm(found: Harm) -> list[str]:
    def listed(parts: Iterable[HarmedBy]) -> str:
        harmful = [part for part in sorted(parts, key=lambda part: -part.kl) if part.kl][:_MOST_PARTS]
        return ", ".join(f"{part.module or part.kind} {divergence(part)}" for part in harmful) or "none"

    return [
        f"Simulated on {counted(found.predictions, 'prediction')}, quantization gives {found.kl:.3g}. "
        f"With one kind of part quantized at a time, the worst are {listed(by_kind(found.parts))}.",
        f"The worst layers are {listed(part for part in found.parts if part.module)}. A ~ marks an estimate.",
    ]


def _worst(measure: Measure) -> str:
    known = measure.worst is not None and measure.worst != measure.target and not is_share(measure)
    return f"; worst {measure.worst:.4g}, on sample {measure.worst_sample}" if known else ""


def _interval(measure: Measure) -> str:
    """Those of other measures serve `diff`."""
    shown = measure.interval and measure.name in OF_PREDICTIONS
    return " (95% interval {:.3g} to {:.3g})".format(*measure.interval or ()) if shown else ""


def _measure(measure: Measure) -> str:
    beside = "" if measure.pytorch is None else f" on the target, {measure.pytorch:.4g} in PyTorch"
    figure = f"{measure.target:.4g}{_interval(measure)}"
    return f"Measured {measure.name}: {figure}{beside} (of {measure.count}){_worst(measure)}."


def limit(one: Limit) -> str:
    measure, way = one.measure, "at most" if one.at_most else "at least"
    figure = next(
        text for digits in (4, 6, 17) if float(text := f"{measure.target:.{digits}g}") != one.bound or one.met
    )
    beside = "" if measure.pytorch is None else f", PyTorch has {measure.pytorch:.4g}"
    return (
        f"The goal is {'met' if one.met else 'missed'}: {measure.name} is {figure} on average{_interval(measure)} "
        f"and must be {way} {one.bound:g}{beside}{_worst(measure)}."
    )


def incomplete(missing: Sequence[Gap], check: str) -> list[str]:
    ways = dict.fromkeys(gap.way_out for gap in missing if gap.way_out)
    return (
        [" ".join((f"{check} is incomplete: {' and '.join(gap.reason for gap in missing)}.", *ways))] if missing else []
    )


def _beside_verdict(report: Report) -> list[str]:
    if report.verdict != "clean":  # other lines tell of the stages and operators that were left out
        return incomplete(report.missing, "The check")
    lines = [f"To complete the check: {way}" for way in dict.fromkeys(gap.way_out for gap in gaps(report)) if way]
    if not report.goal and not all(map(is_own, report.measures)):
        lines.append("Your own measure does not decide the verdict, so judge its figure yourself.")
    return lines


def is_share(measure: Measure) -> bool:
    """Whether it is one of opdrift's own, which lie between 0 and 1."""
    return re.fullmatch(r"top-\d+ (agreement|accuracy)", measure.name) is not None


def is_own(measure: Measure) -> bool:
    """Whether opdrift took it, and not a function of the user's."""
    return is_share(measure) or measure.name in (COSINE, *OF_PREDICTIONS)


def step(call: Step) -> str:
    parts = [f"step {call.index}: output {decibels(call.sqnr_db)}"]
    if call.buffer_sqnr_db is not None:
        parts.append(f"worst buffer {call.buffer} {decibels(call.buffer_sqnr_db)}")
    if call.tokens:
        right, own = call.tokens
        parts.append(f"token {own}" + (f" in place of {right}" if own != right else ""))
    return ", ".join(parts)


def _sequence(report: Report) -> list[str]:
    lines = []
    if buffers := [call for call in report.steps if call.buffer_sqnr_db is not None]:
        worst = min(buffers, key=lambda call: call.buffer_sqnr_db or 0)
        lines.append(
            f"The worst buffer is {worst.buffer} after step {worst.index}: {decibels(worst.buffer_sqnr_db or 0)}."
        )
    if report.token_change:
        lines.append(report.token_change.summary)
    elif report.steps and all(call.tokens for call in report.steps):
        lines.append(f"All {counted(len(report.steps), 'step')} give PyTorch's token.")
    return lines


def _where(report: Report) -> str:
    """An operator that no delegate took never meets the simulator."""
    compared = [operator for operator in report.operators if operator.compared]
    on_cpu = [operator for operator in compared if operator.on_cpu]
    if not on_cpu:
        return f"on the {report.executed_on}"
    if not any(operator.partitions for operator in compared):
        return "on the CPU"
    in_part = " wholly or in part" * any(operator.partitions for operator in on_cpu)
    return f"({len(compared) - len(on_cpu)} on the {report.executed_on}, {len(on_cpu)} on the CPU{in_part})"


def coverage(report: Report) -> list[str]:
    """What else was measured, and what was and was not checked."""
    covered, judged = report.coverage, {each.measure.name for each in report.goal}
    lines = [*map(limit, report.goal), *(_measure(each) for each in report.measures if each.name not in judged)]
    lines += [*_beside_verdict(report), *_sequence(report)]
    if outputs_only(report):
        lines.append(
            f"Compared only the outputs, from the {report.executed_on}, on {counted(report.samples, 'sample')}."
        )
    elif report.samples:
        watched = counted(report.samples - report.unwatched, "step" if report.steps else "sample")
        lines.append(
            f"Compared {covered.compared} of {counted(covered.operators, 'operator')} {_where(report)}, "
            f"{precision(report)}, {watched}."
        )
    if report.unwatched:
        lines.append(
            f"Judged the outputs of all {report.samples:,} samples. "
            f"With --verify, the operators are compared on the other {report.unwatched:,} too."
        )
    if report.interrupted:
        lines.append("Interrupted: not all of the work was done. `opdrift reduce` and `opdrift fix` take this bundle.")
    if covered.compared < covered.operators:
        lines.append(
            f"Left out, or seen only in a long segment: {counted(covered.operators - covered.compared, 'operator')}. "
            "`opdrift show --operators` says which."
        )
    if report.not_checked:
        lines.append(f"Stages not checked: {', '.join(report.not_checked)}.")
    if report.samples and report.watching == "not-checked" and not outputs_only(report):
        way = "; compare with a .pte that does not dump" if report.on_device else ""
        lines.append(f"Whether watching changes the result was not checked{way}.")
    return lines


def scope(report: Report) -> list[str]:
    """The `coverage`, and what goes without saying on a short screen."""
    lines = coverage(report) if report.not_checked else [*coverage(report), "All stages checked."]
    if report.cached:
        lines.append("The lowering came from the cache; OPDRIFT_CACHE=off makes it anew.")
    return [*lines, if_still_wrong(report)] if report.verdict == "clean" else lines


def if_still_wrong(report: Report) -> str:
    if report.on_device:
        return "If the application is still wrong, check the inputs it fails on, and how it feeds the model."
    return "If the device is still wrong, check the inputs it fails on, and give its raw outputs to `opdrift compare`."


def no_reproducers(report: Report) -> list[str]:
    numbered = enumerate((finding.no_reproducer for finding in report.findings), 1)
    return [f"No reproducer for finding {number}: {reason}." for number, reason in numbered if reason]
