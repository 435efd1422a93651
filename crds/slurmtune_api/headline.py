"""The one score that a run is known by: the share of right answers wherever there is one, with its metric named."""

from slurmtune_api.results import LOSSES, DatasetScores

# For each metric that can lead: its word in a column, its name in a sentence, and what its samples are.
_WORDS = {
    "exactCalls": ("calls", "Exact calls", "prompts"),
    "exactMatch": ("exact", "Exact match", "prompts"),
    "preferenceAccuracy": ("preferred", "Preference accuracy", "pairs"),
    "accuracy": ("tokens", "Token accuracy", "rows"),
    "teacher.kl": ("KL", "The distance to the teacher", "answers"),
}
_VERDICTS = {"better": "That is better.", "worse": "That is worse.", "unclear": "The difference may be chance."}
NO_HEADLINE = "The scored rows have no references, and no grader marked the answers."


def headline_metric(scores: DatasetScores) -> str | None:
    """Scores from 0.1.0 name none. None if the rows have only prompts, and no grader has marked the answers."""
    candidates = (scores.headline_metric, "exactCalls", "preferenceAccuracy", "accuracy")
    return next((metric for metric in candidates if metric and None not in _both(scores, metric)), None)


def headline_word(metric: str) -> str:
    return _WORDS[metric][0] if metric in _WORDS else metric


def headline(scores: DatasetScores) -> str | None:
    if not (metric := headline_metric(scores)):
        return None
    base, tuned = _both(scores, metric)
    style = ".3f" if metric in LOSSES else ".0%"
    return f"{headline_word(metric)} {base:{style}} -> {tuned:{style}}"


def headline_sentence(scores: DatasetScores) -> str:
    if not (metric := headline_metric(scores)):
        return NO_HEADLINE
    base, tuned = _both(scores, metric)
    _, name, unit = _WORDS.get(metric, ("", f"The grader {metric}", "prompts"))
    sample = f"{scores.samples.get(metric, scores.rows)} {unit}"
    style = ".3f" if metric in LOSSES else ".1%"
    if scores.base.measured() == scores.tuned.measured():
        sentences = [f"{name}: {tuned:{style}} on {sample}."]
    else:
        sentences = [f"{name} went from {base:{style}} to {tuned:{style}} on {sample}."]
        sentences += [_VERDICTS[scores.changes[metric].verdict]] if metric in scores.changes and base != tuned else []
    if scores.majority is not None:
        sentences.append(f"Always giving the commonest label scores {scores.majority:.1%}.")
    return " ".join(sentences)


def _both(scores: DatasetScores, metric: str) -> tuple[float | None, float | None]:
    return scores.base.value(metric), scores.tuned.value(metric)
