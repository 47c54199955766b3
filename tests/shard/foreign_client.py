"""A client that knows only protos/ and its comments. Usage: foreign_client.py ADDRESS < TOKEN"""

import json
import queue
import struct
import sys

import grpc
import ps_pb2 as pb
import ps_pb2_grpc

TOKEN = sys.stdin.read()
MASK = 2**64 - 1


class Stream:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.outbox = queue.Queue()
        self.inbox = ps_pb2_grpc.ParameterServerStub(self.channel).Exchange(
            iter(self.outbox.get, None),
            metadata=[("authorization", f"Bearer {TOKEN}")],
            timeout=120,
        )

    def call(self, request, payload=b""):
        while True:
            self.outbox.put(pb.Frame(request=request, size=len(payload), data=payload[:5]))
            if payload[5:]:
                self.outbox.put(pb.Frame(data=payload[5:]))
            first = next(self.inbox)
            data = first.data
            while len(data) < first.size:
                data += next(self.inbox).data
            if first.reply.status != pb.Reply.WAIT:
                assert first.reply.status == pb.Reply.OK, first.reply
                return first.reply, data


def bucket(id_):
    x = (id_ + 0x9E3779B97F4A7C15) & MASK
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & MASK
    return (x ^ (x >> 31)) >> 52


coordinator = Stream(sys.argv[1])
spec = {
    "name": "foreign",
    "kind": "table",
    "shape": [1],
    "optimizer": {"type": "Adagrad", "lr": 0.5},
    "init": {"type": "Constant", "value": 10},
}
coordinator.call(pb.Request(create=pb.Create(spec=json.dumps(spec))))
view = coordinator.call(pb.Request(describe=pb.Describe()))[0].view
gradients = [(id_, 1.0) for id_ in range(-10, 10)] + [(3, -4.0), (-7, 2.0), (3, 1.0)]
bags = [[(20, 1.0), (21, 2.0), (22, 3.0), (23, 4.0)], [], [(3, 0.5), (21, -1.0)]]
rows, pooled = {}, [0.0] * len(bags)
for index, shard in enumerate(view.shards):
    stream = Stream(shard.address)
    to = dict(cluster=view.cluster, shard=index, epoch=shard.epoch, map_version=view.map_version)
    mine = [pair for pair in gradients if view.owners[bucket(pair[0])] == index]
    ids = struct.pack(f"<{len(mine)}q", *(id_ for id_, _ in mine))
    values = struct.pack(f"<{len(mine)}f", *(value for _, value in mine))
    parts = pb.Parts(names=["foreign"], counts=[len(mine)])
    push = pb.Request(**to, push=pb.Push(client="someone", number=1, parts=parts))
    for _ in range(2):  # the second time as if the reply had been lost
        stream.call(push, values + bytes(-len(values) % 8) + ids)
    data = stream.call(pb.Request(**to, pull=pb.Pull(parts=parts)), ids)[1]
    rows.update(zip((id_ for id_, _ in mine), struct.unpack(f"<{len(mine)}f", data), strict=True))

    shares = [[pair for pair in bag if view.owners[bucket(pair[0])] == index] for bag in bags]
    mine = [pair for share in shares for pair in share]
    keys = struct.pack(
        f"<{len(mine)}q3I{len(mine)}f",
        *(id_ for id_, _ in mine),
        *map(len, shares),
        *(weight for _, weight in mine),
    )
    keys += bytes(-len(keys) % 8)
    parts = pb.Parts(bags=[pb.Bags(name="foreign", ids=len(mine), bags=3, weighted=True)])
    then = pb.Pull(parts=parts)
    push = pb.Push(client="someone", number=2, parts=parts, lr={"foreign": 0}, then_pull=then)
    stream.call(pb.Request(**to, push=push), struct.pack("<3f4x", 2, 7, 1) + keys + keys)
    data = stream.call(pb.Request(**to, pull=then), keys)[1]
    pooled = [a + b for a, b in zip(pooled, struct.unpack("<3f", data), strict=True)]
    stream.channel.close()


def describe():
    return coordinator.call(pb.Request(revision=1, describe=pb.Describe()))[0].view


def scan(stream, to, buckets):
    """Returns the weight and the accumulator of every row in these buckets of one shard."""
    found, first = {}, buckets[0] << 52
    absent = next(id_ for id_ in range(1000, 9999) if bucket(id_) in buckets)
    while buckets:
        listing = pb.ListIds(name="brief", buckets=buckets, first_hash=first)
        reply, keys = stream.call(pb.Request(**to, list_ids=listing))
        keys += struct.pack("<q", absent)
        ids = struct.unpack(f"<{len(keys) // 8}q", keys)
        reading = pb.ReadRows(name="brief", columns=["w", "h"])
        data = stream.call(pb.Request(**to, read_rows=reading), keys)[1]
        stored = [id_ for id_, flag in zip(ids, data, strict=False) if flag]
        values = struct.unpack(f"<{2 * len(stored)}f", data[len(ids) + -len(ids) % 8 :])
        assert not found.keys() & stored
        found |= {id_: values[place :: len(stored)] for place, id_ in enumerate(stored)}
        buckets = [one for one in buckets if ((one + 1) << 52) - 1 > reply.last_hash]
        first = buckets and max(reply.last_hash + 1, buckets[0] << 52)
    return found


create = pb.Create(spec=json.dumps(spec | {"name": "brief"}))
coordinator.call(pb.Request(revision=1, create=create))
view, left = describe(), {}
for index, shard in enumerate(view.shards):
    stream = Stream(shard.address)
    to = dict(cluster=view.cluster, shard=index, epoch=shard.epoch, map_version=view.map_version)
    to["revision"] = 1
    owned = {one for one, owner in enumerate(view.owners) if owner == index}
    mine = [id_ for id_ in range(60) if bucket(id_) in owned]
    values = struct.pack(f"<{len(mine)}f", *(id_ + 1 for id_ in mine))
    odd = [id_ for id_ in mine if id_ % 2]
    for number, action, ids, data in (
        (3, pb.Push.APPLY, mine, values),
        (4, pb.Push.DELETE, odd, b""),
    ):
        parts = pb.Parts(names=["brief"], counts=[len(ids)])
        push = pb.Push(action=action, client="someone", number=number, parts=parts)
        keys = struct.pack(f"<{len(ids)}q", *ids)
        stream.call(pb.Request(**to, push=push), data + bytes(-len(data) % 8) + keys)
    left |= scan(stream, to, sorted(owned))
    stream.channel.close()
assert left == {id_: (9.5, (id_ + 1) ** 2) for id_ in range(0, 60, 2)}, left
drop = pb.Drop(id="random", names=["brief"], created={"brief": view.parameters[1].created})
coordinator.call(pb.Request(revision=1, drop=drop))
assert [json.loads(one.spec)["name"] for one in describe().parameters] == ["foreign"]
coordinator.channel.close()
assert "ps" not in sys.modules
print(json.dumps([rows, pooled]))
