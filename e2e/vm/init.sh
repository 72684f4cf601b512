#!/busybox sh
# The guest's first process. /settings holds its variables and the command.
set -e
/busybox mkdir -p /bin /host /layer /new /exchange
/busybox --install -s /bin
export PATH=/bin
. /settings

for file in /module-*; do insmod "$file"; done
options=trans=virtio,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
mount -t 9p -o $options exchange /exchange

# Nomad schedules by the size of its data directory's file system.
mount -t tmpfs -o size=20g,mode=755 layer /layer
mkdir /layer/upper /layer/work /layer/empty
lower=/host
[ -z "$foreign" ] || lower=/layer/empty
mount -t overlay -o lowerdir=$lower,upperdir=/layer/upper,workdir=/layer/work root /new
cd /new
mkdir -p .guest/exchange proc sys dev run tmp etc root bin usr/bin
cp /busybox .guest/
mount --move /exchange .guest/exchange

if [ "$foreign" ]; then
	mkdir -p var/tmp var/lib var/log
	chmod 1777 tmp var/tmp
	cp /busybox bin/
	chroot . /bin/busybox --install -s /bin
	ln -s /bin/env usr/bin/env
	printf 'root:x:0:0::/root:/bin/sh\ndaemon:x:1:1::/:/bin/false\nnobody:x:65534:65534::/nonexistent:/bin/false\n' >etc/passwd
	printf 'root:x:0:\ndaemon:x:1:\ndisk:x:6:\nnogroup:x:65534:\n' >etc/group
	echo '127.0.0.1 localhost' >etc/hosts
	echo 'nameserver 127.0.0.1' >etc/resolv.conf
	mkdir -p ".$module"
	mount --bind "/host$module" ".$module"
	if [ "$program" ] && [ ! -e ".$program" ]; then
		mkdir -p ".$(dirname "$program")"
		cp "/host$program" ".$program"
	fi
fi
# One directory at a time, since /bin and /lib may be links into /usr.
if [ "$packages" ]; then
	for dir in "/host$packages"/*/; do
		mkdir -p "$(basename "$dir")"
		cp -af "$dir". "$(basename "$dir")/"
	done
fi

mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t tmpfs -o size=20g,mode=755 run run
mount -t devtmpfs dev dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs shm dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
# Neither an overlay nor this kernel's tmpfs can have an id-mapped mount.
mkdir -p /dev disk
mount -t devtmpfs dev /dev
truncate -s 16M /layer/disk
mke2fs -F /layer/disk >/dev/null
mount -t ext4 -o loop /layer/disk disk
if [ "$cgroup_v1" ]; then
	mount -t tmpfs -o mode=755 cgroup sys/fs/cgroup
	for controllers in cpu,cpuacct cpuset freezer memory pids; do
		mkdir sys/fs/cgroup/$controllers
		mount -t cgroup -o $controllers cgroup sys/fs/cgroup/$controllers
	done
	ln -s cpu,cpuacct sys/fs/cgroup/cpu
	ln -s cpu,cpuacct sys/fs/cgroup/cpuacct
else
	mount -t cgroup2 -o nsdelegate cgroup sys/fs/cgroup
fi
ip link set lo up
hostname guest
stty -onlcr
ulimit -n 65536

# The shell stays as process 1, to reap orphans. Mounts are shared, as under systemd.
exec switch_root /new /.guest/busybox sh -c '
	/.guest/busybox mount --make-rshared /
	cd "$0" && /.guest/busybox env -i "$@" </dev/null
	echo $? >/.guest/exchange/code
	/.guest/busybox poweroff -f' "$work_dir" "$@"
