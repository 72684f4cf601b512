#!/bin/bash
# Makes a host out of new mount and UTS namespaces, and then runs each file whose
# path arrives on its pipe, in one shell, as a user would paste them.
set -eu
cluster=$1 name=$2
dir=$cluster/$name

mount --make-rshared /
hostname "$name"
for path in /run /opt /var/lib/prometheus /var/log "$dir/etc"; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
mkdir "$dir"/etc/{upper,work} /opt/nomad
mount -t overlay -o "lowerdir=/etc,upperdir=$dir/etc/upper,workdir=$dir/etc/work" overlay /etc
mount --bind "$dir" /opt/nomad
mount --bind "$cluster/bin" /usr/local/bin
chown prometheus /var/lib/prometheus
cp -r "$cluster"/etc/. /etc
ip route add default via 10.20.0.254 # Nomad looks for one; no host has this address

export HOME=$dir/home CLUSTER=$cluster PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
cd
exec 9<>"$dir/pipe"
while read -r -u 9 block; do
	# shellcheck disable=SC1090
	source "$block" 9<&- >"$block.out" 2>&1
	touch "$block.done"
done
