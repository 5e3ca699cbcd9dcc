"""The Helm chart and the example, as Kubernetes objects."""

import json
import pathlib
import re
import shutil
import subprocess
import tempfile

import pytest
import yaml

ROOT = pathlib.Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/gpumemd"
EXAMPLE = ROOT / "deploy/kubernetes"
IMAGE = {"image": {"repository": "gpumemd"}}
MONITORED = {part: {"enabled": True} for part in ("serviceMonitor", "prometheusRule", "dashboard")}


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def run(*command, **options):
    """Returns the finished process, which must have succeeded."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def offline_helm(*arguments, values):
    need("helm")
    with tempfile.NamedTemporaryFile() as no_cluster:
        command = ["helm", "--kubeconfig", no_cluster.name, *arguments, CHART, "--values", "-"]
        return run(*command, input=json.dumps(IMAGE | values)).stdout


def by_name(text):
    """The objects of a YAML stream, by KIND/NAME."""
    objects = filter(None, yaml.safe_load_all(text))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in objects}


def render(**values):
    return by_name(offline_helm("template", "gpumemd", values=values))


def example_pod():
    return by_name((EXAMPLE / "job.yaml").read_text())["Job/train"]["spec"]["template"]


def manual_block(containing):
    """The block of docs/kubernetes.md that holds these words."""
    blocks = re.findall(
        r"^```\w+\n(.*?)^```", (ROOT / "docs/kubernetes.md").read_text(), re.S | re.M
    )
    (block,) = (block for block in blocks if containing in block)
    return block
