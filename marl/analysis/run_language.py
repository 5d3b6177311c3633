"""Analyse a run's emergent language: evaluate on every split, record the messages, and intervene on them."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl.analysis import drift, influence
from marl.analysis.contact_sheet import write_sheets
from marl.analysis.language import analyse, entry
from marl.analysis.referents import Referents
from marl.analysis.utterances import write_table
from marl.config.schema import Episodes, Seed
from marl.data.utterances import MAX_ROWS, Utterances
from marl.envs.game import Split
from marl.envs.game_env import GameEnv
from marl.errors import IllegalAction, UserError
from marl.evaluation.conditions import trained_task
from marl.evaluation.evaluator import Evaluator
from marl.evaluation.trained import load_policy, tested_things
from marl.evaluation.transcript import Speaker, Transcript, speakers_of, written
from marl.language import Undefined
from marl.language.arrays import Array, Messages
from marl.language.interventions import Intervention
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runs.folder import RunFolder
from marl.settings import checked
from marl.specs.contract import Contract
from marl.specs.spaces import dotted

DEAF = 0.01
"""Causal influence below this many bits counts as zero."""
CONFIDENCE = 0.999


def analyse_run(
    run: Path,
    seed: int | None,
    checkpoint: str | None,
    episodes: int | None,
    out: str | None,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> dict[str, Any]:
    """Return a report on a run's language, and write its utterances to a CSV file, with any contact sheets beside it.

    With the default arguments, the test episodes are those of the run's final evaluation.
    """
    path = Path(out) if out else RunFolder.open(run).dir / "language.csv"
    if path.suffix.lower() != ".csv":
        raise UserError(f"--out must name a .csv file, got {path}.")
    if out and path.exists():
        raise UserError(f"{path} already exists, and --out never overwrites. Name a new file.")
    policy = load_policy(run, checkpoint or "best", "cpu", trust_code, accept_changes)
    config = policy.origin
    task = trained_task(policy)
    count = checked("episodes", config["eval"]["episodes"] if episodes is None else episodes, Episodes)
    chosen = checked("seed", config["seed"] if seed is None else seed, Seed)
    if count < 2:
        raise UserError("Shuffling swaps messages between episodes, so it needs at least 2. Raise --episodes.")

    def evaluator(split: Split, episodes: int) -> contextlib.closing[Evaluator]:
        rng = Random.from_seeds([chosen])
        return contextlib.closing(Evaluator(task, split, episodes, rng, config["num_envs"], config["guard"]))

    source = {"source": str(run), "checkpoint": checkpoint or "best", "episodes": count}
    source["things"] = tested_things(policy, task)
    if any(actor.talks for actor in policy.actors) and not speakers_of(policy.contract):
        if out:
            raise UserError("This run's messages stay inside its networks, so there is no table. Leave out --out.")
        with evaluator("test", count) as play:
            return source | _team_report(play, policy)
    scores, transcripts = {}, {}
    for split in get_args(Split):
        with evaluator(split, count) as play:
            notes = _require_speakers(play.env.contract)
            budget = MAX_ROWS // len(get_args(Split)) // len(speakers_of(play.env.contract))
            transcripts[split] = transcript = Transcript(play.env, budget, all_actions=True)
            (scores[split],) = play(policy, watch=transcript)
            if not transcript.complete:
                raise UserError(f"{count:,} episodes of this task exceed {budget:,} frames a split. Lower --episodes.")
            if split == "test":
                effects = _intervene(play, policy)
    table = _tabulate(transcripts)
    if not table.messages:
        raise UserError("No speaker was active in any episode, so there are no messages. Check the game's `active`.")
    table.notes += notes
    table.notes.append(
        "The lexicon and metrics cover the train, validation and test episodes together. Those in a run's logs and in "
        "load_results cover validation episodes only."
    )
    if not transcript.attributes:
        table.notes.append("The task names no meanings. For a lexicon, give the game `attributes` and `meaning`.")
    # Not the run's seed, so that the table alone gives the same baselines.
    in_words = [speaker for speaker in transcript.speakers if speaker.action.space.vocabulary]
    ends = {x.name: str(x.eos) for x in transcript.speakers if x.eos is not None and x not in in_words}
    if ends:
        table.context["eos"] = [ends.get(name, "") for name in table.speakers]
    report = analyse(table, ends, seed or 0)
    with evaluator("test", min(count, influence.EPISODES)) as play:
        for speaker in (speaker for speaker in transcript.speakers if speaker.name in report["speakers"]):
            sent = np.concatenate([own.utterances(speaker, 0)[1] for own in transcripts.values()])
            bits = _influence(play, policy, speaker, sent, chosen)
            report["speakers"][speaker.name]["metrics"]["causal_influence"] = entry(bits)
    if in_words:
        report["notes"].append("These metrics are over words between spaces. Those in a run's logs are over tokens.")
        paths = drift.other_seeds(run)
        others = [load_policy(path, checkpoint or "best", "cpu", trust_code, accept_changes) for path in paths]
        with evaluator("test", min(count, drift.EPISODES)) as play:
            report["drift"] = drift.measure_drift(play, policy, others)
    referents = {
        speaker.name: found
        for speaker in transcript.speakers
        if speaker.name in report["speakers"] and (found := Referents.of(list(transcripts.values()), speaker))
    }
    for name, found in referents.items():
        report["speakers"][name]["metrics"]["feature_topsim"] = entry(*found.feature_topsim(seed or 0))
    write_table(table, path)
    report["contact_sheets"], left_out = write_sheets(referents, path, seed or 0, overwrite=not out)
    report["notes"] += left_out
    listening, verdict = _verdict(report["speakers"], effects["shuffle"], continuous=bool(notes))
    report |= {"table": str(path), "splits": scores, "interventions": effects}
    return source | report | {"listening": listening, "verdict": verdict}


def _team_report(play: Evaluator, policy: Policy) -> dict[str, Any]:
    """For a `TeamModel`, whose messages are no actions: the interventions, and how often any gates are open."""
    gates: dict[str, list[Tensor]] = defaultdict(list)

    def watch(step: TensorDictBase, counts: Tensor) -> None:
        seen = policy.contract.read_inputs(step, (step.numel(),))
        for key in (key for actor in policy.actors for key in actor.recorded):
            acts = seen[key[0], "active"] & counts.view(-1, 1)
            gates[key[0]].append(step[key].view_as(acts)[acts])

    (scores,) = play(policy, watch=watch)
    effects = _intervene(play, policy)
    listening, verdict = _verdict({}, effects["shuffle"], continuous=True)
    notes = ["The messages stay inside the networks, so they are muted and shuffled, but have no lexicon."]
    notes += [f"A '{name}' talks at {torch.cat(x).float().mean():.1%} of its steps." for name, x in gates.items()]
    report = {"attributes": [], "speakers": {}, "notes": notes, "splits": {"test": scores}, "interventions": effects}
    return report | {"listening": listening, "verdict": verdict}


def _require_speakers(contract: Contract) -> list[str]:
    """Raise `UserError` if the task has no discrete messages. Return a note about any continuous ones."""
    spaces = {dotted(action.space.key): action.space for _, action in contract.actions()}
    if not contract.messages:
        raise UserError(
            "This task names no messages, so it has no language to analyse. Set `messages` on the game or env to "
            f"those of its actions that are messages, among {list(spaces)}, or train with model=commnet or the like."
        )
    continuous = ", ".join(name for name, s in spaces.items() if s.key in contract.messages and not s.discrete)
    if not speakers_of(contract):
        raise UserError(
            f"{continuous} is continuous, and language metrics need discrete symbols. Train with a Categorical "
            "message, or test these messages with `marl eval --intervene shuffle`."
        )
    return [f"Continuous, so muted and shuffled but not analysed: {continuous}."] if continuous else []


def _intervene(play: Evaluator, policy: Policy) -> dict[str, dict[str, Any]]:
    """Measure how each intervention on the messages changes the return of the agents who hear them.

    Call it right after the evaluation without intervention. Each env repeats its episodes, so differences are paired.
    """
    listeners = _listeners(play.env.contract)
    before, effects = play.returns[0, :, listeners].double().mean(-1), {}
    for kind in get_args(Intervention):
        if kind == "shuffle" and len(before) < 2:
            effects[kind] = {"reason": "the task plays one episode at a time"}
            continue
        try:
            (scores,) = play(policy, kind)
        except IllegalAction:
            effects[kind] = {"reason": "the action mask forbids the replaced messages"}
            continue
        changes = play.returns[0, :, listeners].double().mean(-1) - before
        change, margin = float(changes.sum()) / play.episodes, None
        if (envs := len(before)) > 1:
            from scipy.special import stdtrit

            error = float(changes.std()) * math.sqrt(envs) / play.episodes
            margin = float(stdtrit(envs - 1, CONFIDENCE)) * error
        effects[kind] = {**scores, "return_change": change, "margin": margin, "reason": None}  # type: ignore[dict-item]
    return effects


def _listeners(contract: Contract) -> list[int]:
    """The agents who hear a channel, else those who send no message, else all."""
    hearing, speaking = {link.heard[0] for link in contract.links}, {key[0] for key in contract.messages}
    names = hearing or {group.name for group in contract.groups} - speaking or speaking
    return [i for i, (group, _) in enumerate(contract.agents()) if group.name in names]


def _influence(play: Evaluator, policy: Policy, speaker: Speaker, sent: Array, seed: int) -> float:
    if not isinstance(play.env, GameEnv):
        return Undefined("only a marl.Game can be rewound to try another message")
    if (reason := influence.too_large(play.env.contract)) is not None:
        return reason
    probe = influence.Influence(play.env, policy, speaker, sent, seed)
    play(policy, watch=probe)
    return probe.bits()


def _verdict(speakers: Mapping[str, Any], shuffled: Mapping[str, Any], continuous: bool) -> tuple[str, str]:
    metrics = [speaker["metrics"] for speaker in speakers.values()]
    if not continuous and all(own["distinct"]["value"] == 1 for own in metrics):
        return "silent", "The speaker always sends the same message, so the listener learns nothing from it."
    if shuffled["reason"]:
        return "unknown", f"Messages could not be shuffled, as {shuffled['reason']}. See causal_influence."
    change, margin = shuffled["return_change"], shuffled["margin"]
    effect = (
        f"shuffling the messages changes the listener's return by {change:+.3f} (chance allows {margin:.3f} either way)"
    )
    if change < -margin:
        return "uses", f"The listener uses the messages: {effect}."
    if change > margin:
        return "misled", f"The messages mislead the listener: {effect}."
    bits = [own["causal_influence"]["value"] for own in metrics] or [None]
    if all(margin == 0 if value is None else value < DEAF for value in bits):
        return "ignores", f"The listener ignores the speaker: {effect}."
    return "no_benefit", f"The listener gains nothing measurable from the speaker: {effect}."


def _tabulate(transcripts: Mapping[Split, Transcript]) -> Utterances:
    table = Utterances(defaultdict(list), [], defaultdict(list))
    for split, transcript in transcripts.items():
        if transcript.attributes.keys() != transcripts["train"].attributes.keys():
            raise UserError(f"attributes names other attributes for {split} than for train. Keep them the same.")
        starts = transcript["is_init",][0]
        episodes = (starts.cumsum(1) - 1) * len(starts) + np.arange(len(starts))[:, None]
        steps = transcript.episode_steps()[0]
        for speaker in transcript.speakers:
            meanings, messages = transcript.utterances(speaker, 0)
            if not len(messages):
                continue
            if meanings is not None:
                for (name, values), indices in zip(transcript.attributes.items(), meanings.T.tolist(), strict=True):
                    table.meanings[str(name)] += [str(values[index]) for index in indices]
            ends = Messages.read(messages, speaker.eos).lengths.tolist()
            table.messages += [
                written(speaker.action, row[:end]) for row, end in zip(messages.tolist(), ends, strict=True)
            ]
            own = [
                influence.Response(speaker.group, [speaker.agent], action)
                for action in speaker.group.actions
                if action.space.key not in transcript.contract.messages
            ]
            columns = {
                "split": np.full(starts.shape, split),
                "episode": episodes,
                "step": steps,
                "speaker": np.full(starts.shape, speaker.name),
                "action": _next(
                    _format_actions(transcript, influence.responses_to(speaker, transcript.contract)), starts
                ),
                "speaker_action": _format_actions(transcript, own),
            }
            for name, column in columns.items():
                table.context[name] += map(str, column[transcript.spoke(speaker)[0]].tolist())
    context = {name: cells for name, cells in table.context.items() if any(cells)}
    return Utterances(dict(table.meanings), table.messages, context)


def _format_actions(transcript: Transcript, responses: list[influence.Response]) -> Array:
    """Format the actions as a string for each `[env, time]`.

    An agent that had no choice is written as `_`. The string is empty if no agent had one.
    """
    shape = transcript["is_init",][0].shape
    if not responses:
        return np.full(shape, "", dtype=object)

    def columns() -> Iterator[list[str]]:
        for _, agents, action in responses:
            space = action.space
            for agent in agents:
                values = transcript[space.key][0, :, :, agent].reshape(-1, space.components).tolist()
                acts = transcript["chose", *space.key][0, :, :, agent].ravel().tolist()
                word = "{:.0f}" if space.discrete else "{:.6f}"
                yield [" ".join(map(word.format, row)) if act else "_" for row, act in zip(values, acts, strict=True)]

    texts = ["" if set(parts) == {"_"} else " ".join(parts) for parts in zip(*columns(), strict=True)]
    return np.array(texts, dtype=object).reshape(shape)


def _next(actions: Array, starts: Array) -> Array:
    """Return, for each `[env, time]`, the first action at a later step of the same episode."""
    following = np.full_like(actions, "")
    for t in reversed(range(1, actions.shape[1])):
        following[:, t - 1] = np.where(starts[:, t], "", np.where(actions[:, t] != "", actions[:, t], following[:, t]))
    return following
