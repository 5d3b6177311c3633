"""A stand-in for a Unity player: `python unity_player.py --mlagents-port PORT [--script FILE]`, with mlagents-envs.

It speaks ML-Agents' protocol 1.5.0 from the published protobuf definitions, in the order of that package's
`RpcCommunicator.cs`: two exchanges to shake hands, then one whenever an agent asks for a decision or ends. It connects
only to this machine, and notes what it is sent in `received.jsonl`.
"""

import argparse
import itertools
import json
import os
import random
import struct
import sys
import time
import uuid
import zlib

import grpc
import numpy as np
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import PNG
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub

ENGINE, PARAMETERS = "e951342c-4f7e-11ea-b238-784f4387d1f7", "534c891e-810f-11ea-a9d0-822485860400"
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ARCHER, WALKER = "Archer?team=0", "Walker?team=1"
ACTIONS = {ARCHER: (1, [3, 2]), WALKER: (0, [2]), "Late?team=0": (2, []), "3DBall?team=0": (2, [])}
"""By behaviour, the continuous actions and the branches."""
ids = itertools.count()


class Archer:
    """At each step, it is paid for naming the colour that its camera shows and for aiming at the target: 1 at best.

    One wrong colour is masked. It ends after `length` decisions, and begins again under the same id.
    """

    behavior, period = ARCHER, 1

    def __init__(self, length):
        self.id, self.length, self.age, self.reward = next(ids), length, 0, 0.0
        self.deal()

    def deal(self):
        self.colour, self.target = random.randrange(3), random.choice([-0.5, 0.5])

    def sense(self):
        return {"sensors": [{"colour": self.colour}, [self.target]], "masked": [(self.colour + 1) % 3]}

    def act(self, continuous, discrete):
        assert discrete[0] != (self.colour + 1) % 3 and abs(continuous[0]) <= 1
        self.reward += (discrete[0] == self.colour) / 2 + (1 - abs(continuous[0] - self.target)) / 2
        self.deal()
        self.age += 1
        if self.age % self.length == 0:
            return {"done": True}


class Walker(Archer):
    """It decides at every other step, and gets 1 for going to the side that its second sensor shows.

    After `length` decisions it is interrupted, and another takes its place.
    """

    behavior, period = WALKER, 2

    def sense(self):
        return {"sensors": [[self.colour == 0, 1], [self.target]]}

    def act(self, continuous, discrete):
        self.reward += discrete[0] == (self.target > 0)
        self.deal()
        self.age += 1
        if self.age % self.length == 0:
            return {"done": True, "interrupted": True}


def shooting_range():
    """Yields the reports of each exchange, and is sent the actions by id."""
    agents, reports = [Archer(3), Archer(3), Archer(4), Archer(4), Walker(5), Walker(5)], []

    def report(agent, **ending):
        reward, agent.reward = agent.reward, 0.0
        reports.append({"behavior": agent.behavior, "id": agent.id, "reward": reward, **agent.sense(), **ending})

    for step in itertools.count():
        asking = [agent for agent in agents if step % agent.period == 0]
        for agent in asking:
            report(agent)
        actions, reports = (yield reports), []
        for agent in asking:
            if ending := agent.act(*actions[agent.id]):
                report(agent, **ending)
                agent.id = next(ids) if agent.behavior == WALKER else agent.id


def scripted(path):
    """A file's list of exchanges, again and again. While there is a file called `armed`, its text is a fault."""
    with open(path) as file:
        script = json.load(file)
    for reports in itertools.cycle(script):
        yield reports
        if os.path.exists("armed"):
            with open("armed") as file:
                fault = file.read()
            print("NullReferenceException: the bow is missing", flush=True)
            yield time.sleep(600) if fault == "hang" else os._exit(7) if fault == "crash" else None


def png(colour):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = (b"\0" + bytes(255 * (i == colour) for i in range(3)) * 8) * 6
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 6, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def message_of(reports, announced):
    message = UnityMessageProto(header={"status": 200})
    output = message.unity_output
    for own in reports:
        continuous, branches = ACTIONS[name := own["behavior"]]
        if name not in announced:
            announced.add(name)
            spec = {"num_continuous_actions": continuous, "num_discrete_actions": len(branches)}
            spec["discrete_branch_sizes"] = branches
            output.rl_initialization_output.brain_parameters.add(brain_name=name, is_training=True, action_spec=spec)
        info = output.rl_output.agentInfos[name].value.add(
            id=own["id"],
            reward=own.get("reward", 0),
            group_reward=own.get("group_reward", 0),
            done=own.get("done", False),
            max_step_reached=own.get("interrupted", False),
            action_mask=[i in own["masked"] for i in range(sum(branches))] if "masked" in own else [],
        )
        for sensor in own["sensors"]:
            if isinstance(sensor, dict):
                info.observations.add(shape=[3, 6, 8], compression_type=PNG, compressed_data=png(sensor["colour"]))
            else:
                info.observations.add(shape=np.shape(sensor), float_data={"data": np.ravel(sensor)})
        for key, value in own.get("statistics", {}).items():
            value, aggregation = value if isinstance(value, list) else (value, 0)
            body = struct.pack("<i", len(key)) + key.encode() + struct.pack("<fi", value, aggregation)
            output.rl_output.side_channel += STATISTICS.bytes_le + struct.pack("<i", len(body)) + body
    return message


def side_messages(data):
    while data:
        channel, (size,) = str(uuid.UUID(bytes_le=data[:16])), struct.unpack_from("<i", data, 16)
        body, data = data[20 : 20 + size], data[20 + size :]
        (first,) = struct.unpack_from("<i", body)
        if channel == PARAMETERS:
            yield {"parameter": [body[4 : 4 + first].decode(), *struct.unpack("<f", body[-4:])]}
        elif channel != ENGINE:
            yield {"channel": channel}
        elif first < 2:
            yield {("window", "quality")[first]: struct.unpack(f"<{2 - first}i", body[4:])}
        elif first == 2:
            yield {"time_scale": struct.unpack("<f", body[4:])[0]}


def note(entry):
    with open("received.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--mlagents-port", type=int, default=5004)
    parser.add_argument("--script")
    options, rest = parser.parse_known_args()
    if not os.getenv("AS_EDITOR"):
        with open("groups", "a") as file:
            file.write(f"{os.getpgrp()}\n")
    tuning = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
    stub = UnityToExternalProtoStub(grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", tuning))

    def exchange(message):
        answer = stub.Exchange(message, wait_for_ready=True)
        if answer.header.status != 200:
            note({"quit": True})
            sys.exit()
        return answer.unity_input

    about = {"name": "AcademySingleton", "communication_version": "1.5.0", "package_version": "3.0.0"}
    about["capabilities"] = {"baseRLCapabilities": True, "hybridActions": True, "multiAgentGroups": True}
    hello = UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": about})
    random.seed(seed := exchange(hello).rl_initialization_input.seed)
    note({"seed": seed, "port": options.mlagents_port, "arguments": rest})
    given, announced, reports = exchange(UnityMessageProto(header={"status": 200})).rl_input, set(), []
    while True:
        for entry in side_messages(given.side_channel):
            note(entry)
        if given.command == RESET:
            note({"reset": True})
            scene = scripted(options.script) if options.script else shooting_range()
            reports = next(scene)
        else:
            # Actions come in the order in which a behaviour's agents asked.
            queues = {name: iter(own.value) for name, own in given.agent_actions.items()}
            chosen = {own["id"]: next(queues[own["behavior"]]) for own in reports if not own.get("done")}
            actions = {key: (list(x.continuous_actions), list(x.discrete_actions)) for key, x in chosen.items()}
            if options.script and actions:
                note({"actions": actions})
            reports = scene.send(actions)
        goodbye = UnityMessageProto(header={"status": 400})
        given = exchange(goodbye if reports is None else message_of(reports, announced)).rl_input


if __name__ == "__main__":
    main()
