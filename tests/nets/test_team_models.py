"""CommNet, IC3Net, TarMAC and the GNN: their equations, the channel that they share, and training them."""

import json
import math
import types

import pytest
import torch
from torch import nn
from torchrl.data import Categorical, Composite, Unbounded

import marl
from marl.games.levers import Levers
from marl.games.traffic_junction import TrafficJunction
from marl.methods.commnet import CommNet
from marl.methods.gnn import GNN
from marl.methods.ic3net import IC3Net
from marl.methods.tarmac import TarMAC
from marl.nets.bypass import find_bypass
from marl.nets.sending import Bottleneck, Unrolled, team_messages
from tests.support.shortcuts import assert_identical_runs, collect, trainer

MODELS = [CommNet, IC3Net, TarMAC, GNN]
each_model = pytest.mark.parametrize("kind", MODELS)
BUSY = TrafficJunction(arrival_rate=0.8, max_steps=6)
SMALL = {"memory_size": 8, "hidden": (8,)}


def cell_of(model, observation=None, n_agents=3):
    offered = {"observation": observation or Unbounded(2), "n_agents": n_agents}
    return Unrolled(marl.Random.from_seeds([0]), model, offered)


def step(cell, code, active=None, threshold=-math.inf, **more):
    """The states after one step without memory, from `code[row, agent, size]`."""
    active = torch.ones(code.shape[:2], dtype=torch.bool) if active is None else active
    steps = {"code": code, "active": active, "threshold": torch.full(code.shape[:2], threshold), "observation": code}
    return cell(torch.utils._pytree.tree_map(lambda x: x.unsqueeze(1), steps | more))["state"][:, 0]


def codes(rows=2, agents=3):
    return marl.Random.from_seeds(range(rows)).normal(agents, 8)


def hearing(cell, code, **inputs):
    """Whose state in the first row depends on whose code in it, `[receiver, sender]`."""
    jacobian = torch.autograd.functional.jacobian(lambda x: step(cell, x, **inputs)[0].sum(-1), code)
    return (jacobian[:, 0].abs().sum(-1) > 0).int().tolist()


def test_commnet_reads_the_mean_of_the_other_active_agents():
    cell, x = cell_of(CommNet(**SMALL), n_agents=4), codes(1, 4)
    heard = torch.stack([x[0, 1] + x[0, 2], x[0, 0] + x[0, 2], x[0, 0] + x[0, 1], 0 * x[0, 3]])[None] / 2
    expected = cell.cell.gru(x + cell.cell.read[0](heard), x)
    torch.testing.assert_close(step(cell, x, torch.tensor([[True, True, True, False]])), expected)


def test_ic3net_leaves_out_closed_gates_but_divides_by_all_others():
    cell, x = cell_of(IC3Net(**SMALL)), codes(1)
    heard = torch.stack([x[0, 2], x[0, 0] + x[0, 2], x[0, 0]])[None] / 2
    steps = {"code": x, "active": torch.ones(1, 3, dtype=torch.bool), "threshold": torch.tensor([[-9.0, 9, -9]])}
    got = cell({name: value.unsqueeze(1) for name, value in steps.items()})["state"][:, 0]
    torch.testing.assert_close(got, cell.cell.gru(x + cell.cell.read[0](heard), x))


def test_ic3net_with_an_open_gate_is_commnet_and_has_no_gate_to_learn():
    always, x = cell_of(IC3Net(gate="open", **SMALL)), codes(2)
    active = torch.tensor([[True, False, True], [True] * 3])
    torch.testing.assert_close(step(always, x, active, math.inf), step(cell_of(CommNet(**SMALL)), x, active))


@pytest.mark.parametrize("agents", [3, 9])
def test_tarmac_is_scaled_dot_product_attention_over_all_agents(agents):
    cell, x = cell_of(TarMAC(key_size=2, value_size=3, **SMALL), n_agents=agents), codes(2, agents)
    heard = nn.functional.scaled_dot_product_attention(*cell.cell.write(x).split([2, 2, 3], -1))
    torch.testing.assert_close(step(cell, x), cell.cell.gru(torch.cat([x, heard], -1), x))


@pytest.mark.parametrize(("rounds", "expected"), [(1, [[1, 1, 0], [1, 1, 1], [0, 1, 1]]), (2, [[1, 1, 1]] * 3)])
def test_news_travels_one_edge_in_each_round(rounds, expected):
    cell = cell_of(GNN(radius=1.0, position=(0,), rounds=rounds, **SMALL))
    assert hearing(cell, codes(1), observation=torch.tensor([[[0.0, 7], [1, 0], [2, 7]]])) == expected


def test_a_graph_of_the_env_says_whom_each_agent_hears():
    cell = cell_of(GNN(**SMALL), Composite(neighbours=Categorical(2, (3,))))
    graph = torch.tensor([[[0, 1, 0], [0, 0, 0], [1, 1, 0]]])
    assert hearing(cell, codes(1), observation={"neighbours": graph}) == [[1, 1, 0], [0, 1, 0], [1, 1, 1]]


@each_model
def test_only_active_agents_whose_messages_arrive_are_heard(kind):
    cell, code = cell_of(kind(**SMALL)), codes(1)
    assert hearing(cell, code) == [[1, 1, 1]] * 3
    assert hearing(cell, code, active=torch.tensor([[True, False, True]])) == [[1, 0, 1], [0, 1, 0], [1, 0, 1]]
    delivered = torch.ones(1, 3, 1, 3, dtype=torch.bool).index_fill(1, torch.tensor([2]), False)
    assert hearing(cell, code, delivered=delivered) == [[1, 1, 1], [1, 1, 1], [0, 0, 1]]
    with team_messages("mute"):
        assert hearing(cell, code) == torch.eye(3).tolist()


@each_model
def test_shuffled_agents_hear_the_team_of_another_env(kind):
    cell, code = cell_of(kind(**SMALL)), codes(2)
    with team_messages("shuffle"):
        shuffled = step(cell, code)
    mixed = torch.cat([code[:1, :1], code[1:, 1:]], 1)
    torch.testing.assert_close(shuffled[0, 0], step(cell, mixed)[0, 0])


def test_a_bandwidth_limits_the_numbers_or_the_symbols_of_a_message():
    rng, messages = marl.Random.from_seeds([0]), codes(1, 500).requires_grad_()
    assert torch.linalg.matrix_rank(Bottleneck(rng, 8, 2, None)(messages)[0], rtol=1e-4) == 2
    arrived = Bottleneck(rng, 8, 2, 3)(messages)
    assert len(arrived[0].detach().round(decimals=4).unique(dim=0)) == 3**2
    assert torch.autograd.grad(arrived.sum(), messages)[0].abs().sum() > 0


def test_messages_are_dropped_at_the_rate_and_apart():
    run = trainer(BUSY, marl.MAPPO(steps=6), CommNet(drop=0.3, rounds=2, **SMALL), num_envs=64)
    delivered = run.policy.actors[0].encoder._inputs(collect(run))["delivered"].float()
    assert delivered.mean().item() == pytest.approx(0.7, abs=0.01)
    for dim in (1, 2, 3, 4, 5):
        assert (delivered * delivered.roll(1, dim)).mean().item() == pytest.approx(0.49, abs=0.02)


@each_model
@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.sampled("kind", "recurrent")
def test_the_loss_sees_the_policy_that_acted(kind, recurrent):
    model = kind(drop=0.3, rounds=2, vocab_size=3, bandwidth=2, recurrent=recurrent, **SMALL)
    run = trainer(BUSY, marl.MAPPO(steps=4), model, seeds=(0, 1))
    collect(run)
    batch = collect(run)
    active = batch["car", "active"]
    again = run.policy.actors[0](batch).log_prob(batch)
    torch.testing.assert_close(again[active], batch["car", "action_log_prob"][active])


def test_a_gate_is_sampled_and_counts_as_an_action():
    run = trainer(BUSY, marl.MAPPO(steps=6), IC3Net(**SMALL), num_envs=128)
    actor = run.policy.actors[0]
    weights = actor.encoder.team_cell.tensors()
    with torch.no_grad():
        weights["cell.gate.weight"].zero_(), weights["cell.gate.bias"].fill_(math.log(3))
    batch = collect(run)
    talks, joint = batch["car", "talks"], actor(batch)
    assert talks.float().mean().item() == pytest.approx(0.75, abs=0.025)
    own = joint.heads[0]
    extra = joint.log_prob(batch) - own.log_prob(batch["car", "action"])
    torch.testing.assert_close(extra.exp(), torch.where(talks, 0.75, 0.25))
    assert (joint.entropy - own.entropy()).mean().item() == pytest.approx(0.5623, abs=1e-4)
    with torch.no_grad():
        weights["cell.gate.bias"].fill_(-50)
    assert actor(batch).mode()["car", "talks"].equal(talks)


class Secret(marl.Game):
    """One agent sees a bit, and the other must name it. The first is paid `side` times what the second is."""

    side: float = 1.0
    max_steps = 1

    def specs(self):
        return {"agent": marl.Agents(Categorical(3), Categorical(2), 2)}

    def reset(self, rng):
        return {"bit": rng.integers(2), "right": torch.zeros(len(rng), device=rng.device)}

    def step(self, state, actions, rng):
        right = (actions["agent"][:, 1] == state["bit"]).float()
        return marl.Step({**state, "right": right}, {"agent": torch.stack([self.side * right, right], 1)}, True)

    def observe(self, state):
        return {"agent": torch.stack([state["bit"], torch.full_like(state["bit"], 2)], 1)}

    def success(self, state):
        return state["right"]


def learn(model, algo="reinforce", side=1.0, frames=6_400):
    config = {"num_envs": 128, "frames": frames, "algo.steps": 1, "algo.lr": 0.01, "algo.entropy": 0.1}
    config |= {"eval.episodes": 400, "compile": False} | (
        {} if algo == "reinforce" else {"algo.epochs": 1, "algo.minibatches": 1}
    )
    return marl.train(Secret(side=side), algo, model=model, device="cpu", progress=False, run_dir="run", **config)


@pytest.mark.parametrize(
    ("model", "algo"),
    [
        (CommNet(**SMALL), "reinforce"),
        pytest.param(IC3Net(**SMALL), "ippo", marks=pytest.mark.slow),
        pytest.param(TarMAC(bandwidth=1, **SMALL), "mappo", marks=pytest.mark.slow),
        pytest.param(GNN(vocab_size=4, bandwidth=2, **SMALL), "reinforce", marks=pytest.mark.slow),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_team_learns_to_pass_a_secret_and_the_report_shows_it(cli, model, algo):
    assert learn(model, algo).summary["eval"]["success"] == 1
    code, out, _ = cli("language run --json --trust-code")
    report = json.loads(out)
    assert code == 0 and report["listening"] == "uses"
    assert [own["success"] for own in report["interventions"].values()] == pytest.approx([0.5, 0.5], abs=0.1)
    assert "test, muted" in cli("language run --trust-code")[1]


@pytest.mark.slow
def test_an_ic3net_agent_keeps_a_secret_from_its_opponent():
    policy = marl.load(learn(IC3Net(**SMALL), side=-1.0, frames=12_800), "last")
    assert not marl.make_env(Secret(), num_envs=16).rollout(1, policy)["agent", "talks"][..., 0].any()


@pytest.mark.slow
def test_evaluation_drops_messages_too():
    run = learn(CommNet(drop=0.5, **SMALL))
    assert run.summary["eval"]["success"] == pytest.approx(0.75, abs=0.06)
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    pooled = marl.evaluate(marl.load(run), partners={"agent": [str(run.dir), str(run.dir)]}, trust_code=True)
    assert pooled["success"] == pytest.approx(0.75, abs=0.06)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_exports(brief, cli):
    keys = {"model": IC3Net(drop=0.2, **SMALL), "algo.steps": 4, "eval.every": 16}
    whole, half = brief(BUSY, frames=64, **keys), brief(BUSY, frames=32, run_dir="half", **keys)
    assert_identical_runs(marl.resume(half, frames=64), whole)
    assert cli("export half --out exported")[0] == 0


class Loudest(marl.TeamModel):
    sends: int = 1
    mixes: bool = False

    def make_cell(self):
        return LoudestCell(self.memory_size, self.sends, self.mixes)


class LoudestCell(nn.Module):
    def __init__(self, size, sends, mixes):
        super().__init__()
        self.update, self.sends, self.mixes = nn.Linear(2 * size, size), sends, mixes

    def forward(self, code, state, send):
        for _ in range(self.sends):
            messages, reaches = send(state)
            heard = (reaches[..., None] * messages[:, None]).amax(2)
            state = self.update(torch.cat([code, heard], -1)).tanh()
        return state - self.mixes * state.mean(0)


def test_a_model_of_ones_own_stacks_and_gets_the_channel(brief):
    runs = brief(BUSY, model=Loudest(vocab_size=2, drop=0.1, **SMALL), seeds=[0, 1])
    assert runs[0].metrics != runs[1].metrics and "success" in marl.evaluate(marl.load(runs[0]), intervene="mute")


@pytest.mark.parametrize(
    ("task", "algo", "model", "message"),
    [
        (BUSY, "qmix", CommNet(), "needs an on-policy"),
        ("speaker_listener", "mappo", TarMAC(), "'speaker' has only one"),
        (BUSY, "mappo", CommNet(share_parameters=False), "may not share weights"),
        (Levers(), "mappo", GNN(radius=2), "needs each agent's place"),
        (BUSY, "mappo", GNN(position="cars"), "no effect without model.radius"),
        (BUSY, "mappo", marl.TeamModel(), "no `make_cell`"),
        (BUSY, "mappo", Loudest(sends=2), "more often in a step than model.rounds"),
        (BUSY, "mappo", Loudest(sends=0), "must call `send`"),
        (BUSY, "mappo", Loudest(mixes=True), "mixes rows"),
    ],
)
def test_what_cannot_work_is_refused(brief, task, algo, model, message):
    with pytest.raises(marl.UserError, match=message):
        brief(task, algo, model=model)


def mean_of(messages, reaches):
    return (reaches[..., None] * messages[:, None]).sum(2) / reaches.sum(2, keepdim=True).clamp_min(1)


def distances(observation):
    return torch.cdist(*[observation["position"].float()] * 2)


ROUTES = {
    "honest": lambda x: mean_of(x.messages, x.reaches),
    "counts the senders": lambda x: x.reaches.sum(2, keepdim=True) * x.state,
    "hears the near": lambda x: mean_of(x.messages + 1, x.reaches & (distances(x.observation) < 2)),
    "pools states": lambda x: x.state.mean(1, keepdim=True).expand_as(x.state),
    "pools detached codes": lambda x: x.code.detach().roll(1, 1),
    "one agent peeks": lambda x: x.state[:, :1] * (torch.arange(x.state.shape[1]) == 3)[:, None],
    "peeks once trained": lambda x: x.weight * x.state.flip(1),
    "reads observations": lambda x: x.observation["route"].sum(1)[:, None, None] * x.state,
    "counts the active": lambda x: x.active.sum(1)[:, None, None] * x.state,
    "hears raw states": lambda x: mean_of(x.state, x.reaches),
    "hears raw observations": lambda x: mean_of(x.observation["position"].sum(2, keepdim=True), x.reaches) * x.state,
    "ignores reaches": lambda x: x.messages.mean(1, keepdim=True).expand_as(x.state),
}


class Routed(marl.TeamModel):
    route: str = "honest"

    def make_cell(self):
        return RoutedCell(self.memory_size, self.route)


class RoutedCell(nn.Module):
    def __init__(self, size, route):
        super().__init__()
        self.update, self.weight, self.route = nn.Linear(2 * size, size), nn.Parameter(torch.zeros(())), route

    def forward(self, code, state, send, active, observation):
        inputs = types.SimpleNamespace(code=code, state=state, active=active, observation=observation)
        inputs.messages, inputs.reaches = send(state.flip(1) if self.route == "sends for others" else state)
        inputs.weight = self.weight
        return self.update(torch.cat([code, ROUTES.get(self.route, ROUTES["honest"])(inputs)], -1)).tanh()


def policy_for(model, task=BUSY):
    return trainer(task, marl.MAPPO(steps=6), model).policy


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("pools states", "`state`, even when no message"),
        ("pools detached codes", "`code`, even when no message"),
        ("one agent peeks", "`state`, even when no message"),
        ("peeks once trained", "`state`, even when no message"),
        ("sends for others", "`state`, even when no message"),
        ("reads observations", "`observation`, even when no message"),
        ("counts the active", "`active`, even when no message"),
        ("hears raw states", "`state` itself"),
        ("hears raw observations", "`observation`, beyond deciding whom it hears"),
        ("ignores reaches", "messages that do not reach it"),
    ],
)
def test_a_cell_that_bypasses_send_is_refused_before_training(route, cause):
    with pytest.raises(marl.UserError, match=f"In Routed, .*{cause}"):
        policy_for(Routed(route=route, **SMALL))


@pytest.mark.parametrize(
    "model",
    [Routed(route=route, **SMALL) for route in ("honest", "counts the senders", "hears the near")]
    + [kind(rounds=2, drop=0.1, **SMALL) for kind in MODELS]
    + [GNN(radius=2, rounds=2, **SMALL)],
    ids=lambda model: getattr(model, "route", type(model).__name__),
)
def test_a_cell_that_keeps_to_send_is_not_refused(model):
    encoder = policy_for(model).actors[0].encoder
    assert find_bypass(encoder.team_cell.module, encoder.group, model.memory_size, drops=True) is None


def test_a_cell_may_ignore_reaches_only_while_every_message_arrives():
    assert policy_for(Routed(route="ignores reaches", **SMALL), Levers(pool=5)).actors[0].talks
    with pytest.raises(marl.UserError, match="messages that do not reach it"):
        policy_for(Routed(route="ignores reaches", drop=0.1, **SMALL), Levers(pool=5))


def test_a_stored_policy_that_bypasses_send_plays_but_cannot_be_muted(brief, monkeypatch):
    with monkeypatch.context() as unchecked:
        unchecked.setattr("marl.nets.team.find_bypass", lambda *_, **__: None)
        run = brief(BUSY, model=Routed(route="pools states", **SMALL))
    policy = marl.load(run.dir, trust_code=True)
    assert marl.evaluate(policy) == run.summary["eval"]
    with pytest.raises(marl.UserError, match="even when no message"):
        marl.evaluate(policy, intervene="mute")
