"""Each file of deploy/ against its own tool's validator."""

import copy
import functools
import gzip
import importlib.metadata
import json
import operator
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from ps.cli import app, options
from tests.deploy.tools import DEPLOY, call, require_namespaces, tool
from tests.shared import ROOT, shared


def documents(name):
    return {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / name).read_text())}


def closed(schema):
    """Kubernetes drops an unknown key in silence, so here one is an error."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if "properties" in schema:
        result["properties"] = {key: closed(each) for key, each in schema["properties"].items()}
        result.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if key in schema:
            result[key] = closed(schema[key])
    return result


def pods(cluster):
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [group["template"]["spec"] for group in groups]


def parse_command(line):
    """Raises if `shardwell` has no such command or flag."""
    name, *arguments = shlex.split(line.rpartition("shardwell ")[2])
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def test_the_scripts_pass_shellcheck():
    call(tool("shellcheck"), *DEPLOY.glob("*.sh"), ROOT / ".ci/tools")


def test_the_dockerfile_passes_hadolint_and_finds_what_it_copies():
    call(tool("hadolint"), DEPLOY / "Dockerfile")
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    sources = {word for line in lines if line.startswith("COPY") for word in line.split()[1:-1]}
    kept = re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert sources == set(kept) and all((ROOT / source).exists() for source in sources)


def test_compose_accepts_its_file():
    command = [tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "--profile", "*"]
    config = json.loads(call(*command, "config", "--format", "json").stdout)
    services = config["services"]
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")
    assert parse_command(services["head"]["command"][-1])["foreground"]
    settings = yaml.safe_load(Path(config["configs"]["cluster"]["file"]).read_text())
    disks = {mount["source"] for mount in mounts if mount["target"] == settings["state_dir"]}
    assert len(disks) == settings["nodes"] == 1 + len(services["head"]["depends_on"])
    server = parse_command(shlex.join(services["server"]["command"]))
    assert server["follow"] == f"head:{settings['port']}"
    (secret,) = services["server"]["secrets"]
    assert str(server["token_file"]) == settings["read_token_file"] == secret["target"]


def test_the_config_files_hold_valid_options(tmp_path):
    (tmp_path / "shardwell_token").write_text("hunter2")
    (tmp_path / "shardwell_read_token").write_text("reader")
    compose = (DEPLOY / "cluster.yaml").read_text().replace("/run/secrets/", "")
    kubernetes = documents("kuberay/raycluster.yaml")["ConfigMap"]["data"]["cluster.yaml"]
    for text in (compose, kubernetes):
        (tmp_path / "cluster.yaml").write_text(text)
        config = options.launch_config({"config": tmp_path / "cluster.yaml", "ray_address": "auto"})
        assert (config.settings.port, config.metrics_port) == (7400, 7401)


def test_promtool_accepts_its_files():
    call(
        tool("promtool"), "check", "config", "--syntax-only", DEPLOY / "monitoring/prometheus.yaml"
    )
    call(tool("promtool"), "check", "rules", DEPLOY / "monitoring/alerts.yaml")


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob"])
def test_the_manifests_match_kuberay_schemas(kind):
    with gzip.open(shared(f"kuberay/{kind.lower()}s.v1.schema.json.gz")) as file:
        validator = jsonschema.Draft4Validator(closed(json.load(file)))
    manifest = documents(f"kuberay/{kind.lower()}.yaml")[kind]
    validator.validate(manifest)
    misspelt = copy.deepcopy(manifest)
    pods(misspelt["spec"].get("rayClusterSpec", misspelt["spec"]))[1]["containers"][0]["imag"] = ""
    assert not validator.is_valid(misspelt)


def test_the_kustomization_gives_each_pod_its_own_disk():
    """Kustomize is not installed, so its two kinds of operation are carried out here."""
    manifest = json.loads(json.dumps(documents("kuberay/raycluster.yaml")["RayCluster"]))
    (patch,) = documents("kuberay/kustomization.yaml")["Kustomization"]["patches"]
    for step in yaml.safe_load(patch["patch"]):
        *way, last = (int(key) if key.isdigit() else key for key in step["path"].split("/")[1:])
        parent = functools.reduce(operator.getitem, way, manifest)
        assert parent[last] if step["op"] == "replace" else last not in parent
        parent[last] = step["value"]
    with gzip.open(shared("kuberay/rayclusters.v1.schema.json.gz")) as file:
        jsonschema.Draft4Validator(closed(json.load(file))).validate(manifest)
    assert "persistentVolumeClaim" not in json.dumps(manifest)
    assert parse_command(pods(manifest["spec"])[0]["containers"][1]["args"][0])["replicas"] == 2


def test_the_manifests_have_probes_a_state_volume_and_secrets():
    cluster = documents("kuberay/raycluster.yaml")["RayCluster"]["spec"]
    job = documents("kuberay/rayjob.yaml")["RayJob"]["spec"]
    claim = documents("kuberay/state.yaml")["PersistentVolumeClaim"]["metadata"]["name"]
    for spec in (cluster, job["rayClusterSpec"]):
        assert spec["authOptions"] == {"mode": "token", "secretName": "shardwell"}
        for pod in pods(spec):
            volumes = {volume["name"]: volume for volume in pod["volumes"]}
            assert volumes["state"]["persistentVolumeClaim"]["claimName"] == claim
            for container in pod["containers"]:
                mounted = {mount["name"] for mount in container["volumeMounts"]}
                assert "state" in mounted and mounted <= set(volumes)
                assert "readinessProbe" in container
    assert parse_command(pods(cluster)[0]["containers"][1]["args"][0])["foreground"]
    replicas = job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
    assert parse_command(job["entrypoint"])["nodes"] == 1 + replicas


def test_the_model_servers_follow_the_cluster_with_its_read_token():
    serving, cluster = documents("kuberay/serving.yaml"), documents("kuberay/raycluster.yaml")
    deployment, ray = serving["Deployment"]["spec"], cluster["RayCluster"]
    template, head = deployment["template"], pods(ray["spec"])[0]["containers"][1]
    labels = template["metadata"]["labels"]
    assert serving["Service"]["spec"]["selector"] == deployment["selector"]["matchLabels"] == labels
    (container,) = template["spec"]["containers"]
    options = parse_command(shlex.join(container["args"]))
    assert options["follow"] == f"shardwell:{cluster['Service']['spec']['ports'][0]['port']}"
    probed, exposed = container["readinessProbe"]["grpc"], serving["Service"]["spec"]["ports"][0]
    assert options["port"] == probed["port"] == exposed["port"]
    ours, theirs = (
        {each["name"]: each.get("valueFrom") for each in c["env"]} for c in (container, head)
    )
    assert (
        ours["SHARDWELL_TOKEN"]["secretKeyRef"].items()
        <= theirs["SHARDWELL_READ_TOKEN"]["secretKeyRef"].items()
    )
    ray["spec"]["headGroupSpec"]["template"] = template  # KubeRay's schema has that of a pod.
    with gzip.open(shared("kuberay/rayclusters.v1.schema.json.gz")) as file:
        jsonschema.Draft4Validator(closed(json.load(file))).validate(ray)


def test_the_pods_can_write_to_a_volume_that_ignores_their_fs_group(tmp_path):
    """Such a volume belongs to root. The job's command runs here with its own user and rights."""
    require_namespaces()  # for which one must be root
    state = documents("kuberay/state.yaml")
    job = state["Job"]["spec"]["template"]["spec"]
    (container,), (volume,) = job["containers"], job["volumes"]
    assert (
        volume["persistentVolumeClaim"]["claimName"]
        == (state["PersistentVolumeClaim"]["metadata"]["name"])
    )
    cluster = documents("kuberay/raycluster.yaml")["RayCluster"]["spec"]
    run = documents("kuberay/rayjob.yaml")["RayJob"]["spec"]["rayClusterSpec"]
    (user,) = {pod["securityContext"]["runAsUser"] for pod in pods(cluster) + pods(run)}
    write = [tool("setpriv"), "--reuid", user, "--regid", user, "--clear-groups", "mkdir", "new"]
    tmp_path.chmod(0o755)
    assert "Permission denied" in call(*write, cwd=tmp_path, code=1).stderr

    security, mount = container["securityContext"], container["volumeMounts"][0]["mountPath"]
    rights = ",".join(["-all", *(f"+{name.lower()}" for name in security["capabilities"]["add"])])
    limited = [tool("setpriv"), "--reuid", security["runAsUser"], f"--bounding-set={rights}"]
    call(*limited, *(tmp_path if word == mount else word for word in container["command"]))
    call(*write, cwd=tmp_path)


def test_the_launcher_file_matches_the_schema_of_ray():
    schema = importlib.metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    config = yaml.safe_load((DEPLOY / "ray-launcher.yaml").read_text())
    jsonschema.validate(config, json.loads(schema.read_text()))
    line = "shardwell up" + config["head_start_ray_commands"][-1].partition("shardwell up")[2]
    nodes = parse_command(line)["nodes"]
    assert nodes == 1 + len(config["provider"]["worker_ips"])
