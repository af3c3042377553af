# A virtual machine for coppice on a Mac. docs/mac.md says how to start it.
minimumLimaVersion: 1.0.0
vmType: vz
memory: 8GiB

images:
  - location: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-arm64.qcow2
    arch: aarch64
  - location: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2
    arch: x86_64

# Only the project is shared, under the path that it has on the Mac. The guest's home, and so the store, is on its own disk.
mountType: virtiofs
mounts:
  - location: "{{.Param.project}}"
    writable: true

containerd:
  system: false
  user: false

provision:
  - mode: system
    script: |
      #!/bin/sh
      set -eu
      command -v newuidmap >/dev/null || { apt-get update; apt-get install -y git python3 python3-venv uidmap; }
      grep -q '^{{.User}}:' /etc/subuid || usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 '{{.User}}'
      modprobe -a overlay unix_diag veth
      # Or the daemon might end with your last shell.
      loginctl enable-linger '{{.User}}'
