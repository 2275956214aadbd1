"""Runs a pod of the rendered manifests as the kubelet would, without a container runtime.

It gets a network namespace, a host name, its user, and a read-only root that holds the image, the
system's programs and its volumes, and nothing of any other pod's.
"""

import os
import re
import shlex
import shutil

from .network import HOSTS
from .programs import Program

PATH = "/opt/lockstep/bin:/usr/local/bin:/usr/bin:/bin"


class Kubelet:
    """`images` maps a name to the mounts and variables that stand for it. `secrets` maps a name to
    a folder or to variables, and `names` a host name to its address."""

    def __init__(self, folder, network, images, secrets, names):
        self.folder, self.network, self.images, self.secrets = folder, network, images, secrets
        self.hosts = "".join(f"{address} {name}\n" for name, address in names.items())

    def variables(self, container, name, host):
        fields = {"metadata.name": name, "status.podIP": HOSTS[host]}
        found = {"PATH": PATH, "HOME": "/tmp"} | self.images[container["image"]]["env"]
        for source in container.get("envFrom", []):
            found |= self.secrets[source["secretRef"]["name"]]
        for entry in container.get("env", []):
            found[entry["name"]] = (
                entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            )
        return found

    def volume(self, workload, name, pod):
        """Returns the volume's folder. Only a claim's outlives the pod."""
        spec = workload["spec"]["template"]["spec"]
        volume = next((v for v in spec["volumes"] if v["name"] == name), None)
        if volume is None:
            assert name in [
                claim["metadata"]["name"] for claim in workload["spec"]["volumeClaimTemplates"]
            ]
        folder = (pod if volume else self.folder) / name
        folder.mkdir(exist_ok=True)
        if secret := (volume or {}).get("secret"):
            for file in self.secrets[secret["secretName"]].iterdir():
                shutil.copy(file, folder)
                (folder / file.name).chmod(secret["defaultMode"])
        for path in [folder, *folder.iterdir()]:
            os.chown(path, -1, spec["securityContext"]["fsGroup"])
        folder.chmod(0o775)
        return folder

    def start(self, workload, name, host):
        spec = workload["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        pod = self.folder / name
        shutil.rmtree(pod, ignore_errors=True)
        root = pod / "root"
        (root / "etc").mkdir(parents=True)
        user = spec["securityContext"]["runAsUser"]
        (root / "etc/hosts").write_text(
            "127.0.0.1 localhost\n" + self.hosts + f"{HOSTS[host]} {name}\n"
        )
        (root / "etc/passwd").write_text(f"lockstep:x:{user}:{user}::/tmp:/bin/sh\n")

        mounts = {
            path: path for path in ("/usr", "/bin", "/lib", "/lib64", "/proc", "/sys", "/dev")
        }
        mounts |= self.images[container["image"]]["mounts"]
        mounts |= {
            m["mountPath"]: self.volume(workload, m["name"], pod) for m in container["volumeMounts"]
        }
        steps = [["hostname", name]]
        for target, source in mounts.items():
            steps += [
                ["mkdir", "-p", f"{root}{target}"],
                ["mount", "--rbind", source, f"{root}{target}"],
            ]
        variables = self.variables(container, name, host)
        words = [
            re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], word)
            for word in container["command"] + container["args"]
        ]
        steps.append(
            [
                "exec",
                "chroot",
                f"--userspec={user}:{user}",
                root,
                "env",
                "-i",
                "-C",
                "/tmp",
                *map("=".join, variables.items()),
                *words,
            ]
        )
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return Program(
            "/bin/sh",
            "-c",
            script,
            prefix=[*self.network.inside(host), "unshare", "--mount", "--uts"],
        )
