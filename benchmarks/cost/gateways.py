"""How each gateway is found and configured: on loopback, with no request log or telemetry."""

import grp
import json
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cost.workload import MODEL

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
RUST_ROUTERS = ("smg", "vllm-router")


@dataclass(frozen=True)
class Site:
    """Where one start of a gateway lives."""

    folder: Path
    port: int
    admin_port: int
    replicas: list[str]
    key: str


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    ready_urls: list[str]
    env: dict[str, str] = field(default_factory=dict)


def _backstay(site: Site, source: list[str]) -> Launch:
    listen, admin = f"127.0.0.1:{site.port}", f"127.0.0.1:{site.admin_port}"
    state = str(site.folder / "state")
    return Launch(
        ["serve", *source, "--listen", listen, "--admin", admin, "--state", state],
        # The control process starts later, and its imports are no cost of any request.
        [f"http://{listen}/readyz", f"http://{admin}/api/status"],
    )


def _backstay_default(site: Site) -> Launch:
    return _backstay(site, [part for url in site.replicas for part in ("--replica", url)])


def _backstay_isolation(site: Site) -> Launch:
    rate = {"per_second": 100_000, "burst": 100_000}
    tenant = {"keys": [site.key], "rate": rate, "tokens_per_minute": 10**10, "concurrency": 4096}
    lane = {"concurrency": 4096, "queue": 4096, "timeout": "10m"}
    config = {
        "replicas": [{"url": url} for url in site.replicas],
        "tenants": {"bench": tenant},
        "limits": {"per_user_concurrency": 1024, "per_user_rate": rate},
        "lanes": [
            {"name": "short", "max_input_tokens": 2048, **lane},
            {"name": "long", **lane},
        ],
    }
    path = site.folder / "backstay.yaml"
    path.write_text(json.dumps(config, indent=2))
    return _backstay(site, ["--config", str(path)])


def _router_flags(site: Site) -> list[str]:
    return [
        *("--host", "127.0.0.1", "--port", str(site.port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(site.admin_port)),
        *("--policy", "round_robin", "--log-level", "error", "--worker-urls", *site.replicas),
    ]


def _smg(site: Site) -> Launch:
    arguments = ["launch", "--disable-tokenizer-autoload", *_router_flags(site)]
    return Launch(arguments, [f"http://127.0.0.1:{site.port}/readiness"])


def _vllm_router(site: Site) -> Launch:
    return Launch(_router_flags(site), [f"http://127.0.0.1:{site.port}/health"])


def _nginx(site: Site) -> Launch:
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in site.replicas)
    kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    temp_paths = " ".join(f"{kind}_temp_path {site.folder / kind};" for kind in kinds)
    user = ""
    if os.geteuid() == 0:
        # Started by root, nginx wants a group named nobody, which Debian lacks.
        user = f"user nobody {grp.getgrgid(pwd.getpwnam('nobody').pw_gid).gr_name};"
    path = site.folder / "nginx.conf"
    path.write_text(f"""
        daemon off;
        {user}
        worker_processes 1;
        pid {site.folder / "nginx.pid"};
        error_log stderr error;
        events {{ worker_connections 4096; }}
        http {{
            access_log off;
            {temp_paths}
            client_body_buffer_size 64k;  # or a 32 KB body goes through a file
            keepalive_requests 1000000;
            upstream replicas {{ {servers} keepalive 1024; keepalive_requests 1000000; }}
            server {{
                listen 127.0.0.1:{site.port} backlog=4096;
                location / {{
                    proxy_pass http://replicas;
                    proxy_http_version 1.1;
                    proxy_set_header Connection "";
                    proxy_buffering off;
                }}
            }}
        }}
    """)
    return Launch(["-e", "stderr", "-c", str(path)], [f"http://127.0.0.1:{site.port}/health"])


def _litellm(site: Site) -> Launch:
    deployments = [
        {"model": f"hosted_vllm/{MODEL}", "api_base": f"{url}/v1", "api_key": "none"}
        for url in site.replicas
    ]
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": each} for each in deployments],
        "general_settings": {"master_key": site.key},
    }
    path = site.folder / "litellm.yaml"
    path.write_text(json.dumps(config, indent=2))
    downloads = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"]
    downloads += ["BLOG_POSTS", "POLICY_TEMPLATES"]
    env = {f"LITELLM_LOCAL_{name}": "True" for name in downloads} | {
        "LITELLM_TELEMETRY_DISABLED": "True",
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_LOG": "ERROR",
        # Its default of 1,000 upstream connections leaves no room beside 1,000 streams.
        "AIOHTTP_CONNECTOR_LIMIT": "4096",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    arguments = ["--config", str(path), "--host", "127.0.0.1", "--port", str(site.port)]
    return Launch(arguments, [f"http://127.0.0.1:{site.port}/health/liveliness"], env)


LAUNCHES: dict[str, Callable[[Site], Launch]] = {
    "backstay": _backstay_default,
    "backstay-isolation": _backstay_isolation,
    "smg": _smg,
    "vllm-router": _vllm_router,
    "nginx": _nginx,
    "litellm": _litellm,
}


def is_backstay(name: str) -> bool:
    return name.startswith("backstay")


def program(name: str) -> Path | None:
    if is_backstay(name):
        path = Path(sys.executable).with_name("backstay")
    elif name == "nginx" and (found := shutil.which(name)):
        path = Path(found).absolute()
    else:
        path = TOOLS / name / "bin" / name
    return path if os.access(path, os.X_OK) else None


def how_to_install(name: str) -> str:
    mend = "make setup" if is_backstay(name) else f"benchmarks/install.sh {name}"
    return f"{name} is not installed: run `{mend}`"


def version(name: str, path: Path) -> str:
    if name == "nginx":
        command = [str(path), "-v"]
    else:
        package = "backstay" if is_backstay(name) else name
        script = f"from importlib.metadata import version; print(version({package!r}))"
        command = [str(path.with_name("python")), "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if done.returncode:
        return "unknown"
    return (done.stdout or done.stderr).strip().removeprefix("nginx version: nginx/")
