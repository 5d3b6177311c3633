"""`model=lm`, on tiny random models. transformers and peft, given one sequence at a time, are the oracle."""

import json
from pathlib import Path

import pytest
import torch
from torchrl.envs import set_exploration_type

import marl
from marl import parts
from marl.methods import lm
from marl.methods.grpo import GRPO
from marl.runs.folder import RunFolder
from tests.support import tiny_models

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
PROMPTS = ["small red cat", "the", "small red cat", "small red cat : the large", "wide tree , yes no", "small red"]
END_TOKEN = 2


def adapter(name, symbols=None, **keys):
    """One that has moved away from its model."""
    settings = lm.LanguageModel(name=name, **keys)
    size = len(settings.load_tokenizer())
    network = settings.make_network(marl.Random.from_seeds([0]), symbols or [END_TOKEN, 1, 0, *range(3, size)])
    for i, weight in enumerate(network.parameters()):
        weight.data += 0.3 * marl.Random.from_seeds([i]).normal(*weight.shape)[0]
    return network


def with_peft(name, folder):
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(name), folder).eval()


def plainly(model, prompt, answer):
    """The logits before each token of the answer."""
    return model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]


def weights(run):
    return RunFolder(run).load("last")["learner"]["networks"]


def rollout(run, envs=8):
    policy, env = marl.load(run), marl.make_env(run.config["task"], num_envs=envs)
    with torch.no_grad(), set_exploration_type("random"):
        played = env.rollout(2, policy, break_when_any_done=False)
    return policy, policy.contract.read_batch(played, policy.extras)


@pytest.mark.parametrize(("family", "words"), [("Llama", None), ("GPT2", [END_TOKEN, 7, 4, 11])])
@torch.no_grad()
def test_a_batch_of_unequal_prompts_gets_what_peft_gives_each_alone(family, words, monkeypatch):
    name = tiny_models.save_language_model("model", family, chat=family == "Llama")
    network, noise = adapter(name, words), marl.Random.from_seeds(range(len(PROMPTS))).uniform(5)
    Path("adapter").mkdir()
    network.export(Path("adapter"))
    model, symbols = with_peft(name, "adapter"), list(network.symbols)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for size in (768, 6):
        monkeypatch.setattr(lm, "TREE_SIZE", size)
        messages, written = network.write(PROMPTS, 5, noise, 0.7)
        read, entropies = network.read(PROMPTS, messages, 0.7, base=False)
        based, scores = (
            network.read(PROMPTS, messages, 1, base=True)[0],
            network.score(PROMPTS, [["red cat", "no"]] * 6, False),
        )
        for row, text in enumerate(PROMPTS):
            prompt = tokenizer.encode(f"user {text} <end> bot" if family == "Llama" else text)
            said = messages[row].tolist()
            n = said.index(0) + 1 if 0 in said else 5
            answer = [symbols[symbol] for symbol in said[:n]]
            options = (plainly(model, prompt, answer)[:, symbols] / 0.7).log_softmax(-1)
            assert said[:n] == (options.exp().cumsum(-1) < noise[row, :n, None]).sum(-1).tolist() and not any(said[n:])
            for found in (written, read):
                torch.testing.assert_close(found[row, :n], options[range(n), said[:n]], atol=1e-4, rtol=0)
                assert not found[row, n:].any()
            torch.testing.assert_close(entropies[row, :n], -(options.exp() * options).sum(-1), atol=1e-4, rtol=0)
            with model.disable_adapter():
                expected = plainly(model, prompt, answer)[:, symbols].log_softmax(-1)[range(n), said[:n]]
            torch.testing.assert_close(based[row, :n], expected, atol=1e-4, rtol=0)
            for score, candidate in zip(scores[row], map(tokenizer.encode, ["red cat", "no"]), strict=True):
                expected = plainly(model, prompt, candidate).log_softmax(-1)[range(len(candidate)), candidate].sum()
                torch.testing.assert_close(score, expected, atol=1e-4, rtol=0)
        assert (read - based).abs().max() > 0.1


def test_a_prompt_that_continues_another_can_be_met_while_writing(language_model):
    network, prompts = (
        adapter(language_model, [END_TOKEN, 7], chat=False),
        ["small", "small red red red cat", "small red"],
    )
    messages, log_probs = network.write(prompts, 5, torch.full((3, 5), 1 - 1e-6), 100)
    assert (messages == 1).all()  # The symbol of "red".
    torch.testing.assert_close(log_probs, network.read(prompts, messages, 100, False)[0].detach())


def test_a_candidate_that_begins_another_is_scored_with_the_end(language_model):
    assert adapter(language_model).encode_candidates(["red", "red cat"]) == [(7, END_TOKEN), (7, 11, END_TOKEN)]


def test_the_first_ratio_is_one(talk):
    policy, batch = rollout(talk("speaker", "listener", **{"algo.lr": 0.05}))
    for name in ("speaker", "listener"):
        log_prob = parts.Tokens(policy, name, batch).log_prob.sum(-1)
        torch.testing.assert_close(log_prob, batch[name, "action_log_prob"], atol=1e-5, rtol=0)
        assert (log_prob - parts.Tokens(policy, name, batch, base=True).log_prob.sum(-1)).abs().max() > 1e-3


def test_only_an_agents_own_tokens_and_its_end_token_get_a_loss(talk):
    policy, batch = rollout(talk("speaker", "listener", frames=0))
    batch["speaker", "action"][:] = torch.tensor([7, 0, 9])
    batch["advantage of speaker"], batch["advantage of listener"] = torch.ones(1, 8, 2, 1), torch.zeros(1, 8, 2, 1)
    tokens = parts.Tokens(policy, "speaker", batch)
    assert tokens.counts[0, :, :, 0].tolist() == [[[True, True, False], [False] * 3]] * 8
    assert ((tokens.log_prob != 0) == tokens.counts).all()
    learner = GRPO(steps=2).make_learner(None, policy, 8)
    speaker, listener = (list(actor.parameters()) for actor in policy.actors)
    found = torch.autograd.grad(learner.loss(batch)["loss_policy"].sum(), speaker + listener, materialize_grads=True)
    for positions, agrees in ((2, True), (1, False)):
        loss = -tokens.log_prob[..., :positions].sum() / 16 / 2
        expected = torch.autograd.grad(loss, speaker, retain_graph=True)
        assert all(map(lambda x, y: x.allclose(y, atol=1e-6), found, expected)) == agrees
    assert not any(gradient.any() for gradient in found[len(speaker) :])


def test_all_groups_and_seeds_share_one_backbone_which_is_never_changed_or_stored(talk, language_model):
    held = adapter(language_model)
    before = {key: x.clone() for key, x in held.backbone.model.state_dict().items()}
    keys = {"algo.lr": 0.05, "algo.kl": 0.1, "groups.listener.model.rank": 2}
    runs = talk("speaker", "listener", seeds=[0, 1], **keys)
    assert {actor.members.network.backbone for run in runs for actor in marl.load(run).actors} == {held.backbone}
    torch.testing.assert_close({key: held.backbone.model.state_dict()[key] for key in before}, before, rtol=0, atol=0)
    # Two layers, each with two matrices for the queries and two for the values.
    assert sum(x.numel() for x in weights(runs[0]).values()) == 2 * 4 * 16 * (8 + 2)
    assert all(x.any() for x in weights(runs[0]).values())
    torch.testing.assert_close(weights(talk("speaker", "listener", seed=1, **keys)), weights(runs[1]))


def test_a_resumed_run_is_exact(talk):
    keys = {"algo.kl": 0.1, "algo.epochs": 2, "algo.temperature": 1.5}
    whole, part = talk("speaker", **keys), talk("speaker", frames=16, **keys)
    assert not all(map(torch.equal, weights(whole).values(), weights(part).values()))
    marl.resume(part, frames=32)
    torch.testing.assert_close(weights(part), weights(whole), rtol=0, atol=0)
    assert part.summary["eval"] == whole.summary["eval"]


@pytest.mark.slow
def test_a_tiny_model_learns_to_name_the_objects_and_shuffling_leaves_chance(talk):
    keys = {"task.n_attributes": 1, "task.n_candidates": 4, "task.message_length": 1, "eval.episodes": 400}
    keys |= {"num_envs": 64, "algo.lr": 0.005, "algo.entropy": 0.1, "groups.speaker.model.target_modules": "all-linear"}
    keys |= {"task.speaker_prompt": "{thing}", "groups.speaker.model.chat": False, "task.words": "game"}
    before, run = talk("speaker", frames=0, **keys), talk("speaker", frames=5_000, **keys)
    assert before.summary["eval"]["success"] < 0.5 and run.summary["eval"]["success"] > 0.8
    assert marl.evaluate(marl.load(run), intervene="shuffle")["success"] == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("algo", ["mappo", "reinforce"])
def test_other_policy_gradients_train_it_too(talk, algo):
    assert all(x.any() for key, x in weights(talk("speaker", algo=algo)).items() if ".members." in key)


def test_a_stored_speaker_or_a_script_can_be_the_partner(talk, language_model):
    def first(observation):
        return torch.zeros(len(observation["prompt"]), dtype=torch.int64)

    teacher = talk("speaker", **{"groups.listener.policy": first})
    pupil = talk("listener", **{"groups.speaker.policy": str(teacher.dir), "task.tokenizer": language_model})
    torch.testing.assert_close(*(marl.load(run).actors[0].state_dict() for run in (pupil, teacher)))
    with pytest.raises(marl.UserError, match=r"for the tokens of .* there, but .* for the words"):
        talk(**{"groups.speaker.policy": str(teacher.dir)})


def test_export_writes_an_adapter_that_peft_loads(talk, language_model, cli):
    run = talk("speaker", **{"algo.lr": 0.05})
    for _ in range(2):
        code, out, err = cli(f"export {run.dir} --out out")
        assert code == 0 and "an adapter for" in out and "'listener' is no language model" in err
    model, actor = with_peft(language_model, "out/speaker"), marl.load(run).actors[0]
    (ours,), _ = actor.members.call(0, "read", ["red"], torch.tensor([[7, 9]]), 1, False)
    logits = plainly(model, actor.members.network.encode("red"), [7, 9])[:, :-3]
    torch.testing.assert_close(ours, logits.log_softmax(-1)[[0, 1], [7, 9]], atol=1e-5, rtol=0)
    Path("out/speaker.json").write_text(json.dumps({"producer": "somebody"}))
    assert "not from an earlier export" in cli(f"export {run.dir} --out out")[2]
    assert "no language model" in cli(f"export {talk().dir} --out other")[2]


def test_bf16_is_used_only_if_the_run_asks_for_it(talk):
    for precision, dtype in (("auto", torch.float32), ("bf16", torch.bfloat16)):
        network = marl.load(talk("speaker", precision=precision, frames=16)).actors[0].members.network
        assert network.backbone.model.dtype == dtype and network.weights[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": None}, "needs a name"),
        ({"name": "./nowhere"}, "no model folder"),
        ({"task.words": ["red", "purple"]}, "no single token for the word 'purple'"),
        ({"groups.speaker.model.target_modules": ["nothing"]}, "Set model.target_modules"),
        ({"groups.speaker.model.revision": "0" * 40}, "has changed"),
        ({"algo": "iql"}, "IQL cannot train a language model"),
        ({"task": "referential"}, "reads only text"),
        ({"compile": True}, "works on strings"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(talk, keys, message):
    with pytest.raises(marl.UserError, match=message):
        talk("speaker", **keys)
    assert not Path("run_0").exists()


def test_a_model_that_cannot_be_had_is_refused_with_the_remedy(talk, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(marl.UserError, match=r"could not be downloaded.*hf download some/model --local-dir"):
        talk("speaker", name="some/model")


def test_a_job_that_cannot_fit_is_refused_before_the_model_is_loaded(talk, monkeypatch):
    monkeypatch.setattr("marl.data.model_files.ModelFiles.count_weights", lambda files: 2**40)
    monkeypatch.setattr(marl.TextModel, "load_model", None)
    with pytest.raises(marl.UserError, match=r"4,096\.0 GiB for their weights.*precision=bf16"):
        talk("speaker")


def test_models_that_would_misread_a_tree_or_a_long_prompt_are_refused(talk):
    with pytest.raises(marl.UserError, match="does not follow a given attention mask"):
        talk("speaker", name=tiny_models.save_language_model("bloom", "Bloom"))
    with pytest.raises(marl.UserError, match="attends to 8"):
        talk("speaker", name=tiny_models.save_language_model("short", max_position_embeddings=8))


@pytest.mark.slow
def test_distilgpt2_describes_in_english_and_leaves_a_small_checkpoint(talk, capsys):
    try:
        run = talk("speaker", name="distilbert/distilgpt2", frames=16, progress=True, **{"algo.kl": 0.1})
    except marl.UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("distilgpt2 cannot be had")
    assert Path(run, "checkpoints/last.pt").stat().st_size < 20e6 and "message '" in capsys.readouterr().out
