#!/bin/sh
# mmdebstrap's last hook: turns the Debian tree $1 into the lab's host, with the files under $2.
set -eu
root=$1
cp -rT --preserve=mode "$2" "$root"

chroot "$root" update-initramfs -u
chroot "$root" useradd --create-home --shell /bin/sh --password '*' lab
echo 'lab ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/lab"
install -D -m 644 "$root/srv/id.pub" "$root/home/lab/.ssh/authorized_keys"
chroot "$root" systemctl enable systemd-networkd systemd-resolved kubelet
chroot "$root" systemctl mask systemd-networkd-wait-online.service \
    apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service

# The guest has no network. Our package's dependencies wait in a local repository, not
# installed, so that apt has to resolve them as it would on a real host.
mkdir -p "$root/srv/packages/partial"
APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install --yes --download-only \
    -o Dir::Cache::archives="$root/srv/packages" python3-yaml python3-systemd
(cd "$root/srv/packages" && dpkg-scanpackages . >Packages)
