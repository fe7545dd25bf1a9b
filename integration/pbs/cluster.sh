#!/bin/bash
# A disposable PBS cluster, made from an installed OpenPBS and changing nothing of it.
#
#   cluster.sh start PBS_EXEC DIR           a server on "master", MoMs on "node1" and "node2", or on NODES hosts
#   cluster.sh run   DIR HOST USER COMMAND...
#   cluster.sh stop  DIR                    end every process of the cluster; its files stay
#
# PBS and its PostgreSQL listen on every address, so the cluster has network, mount, UTS, IPC
# and PID namespaces of its own, with a private /etc that knows alice and bob. Each node
# has its own /var/spool/pbs, /run, temporary directory, cron table and login profile.
# It also ends when the standard input of "start" does, so that a killed test leaves nothing.
# It takes root, and DIR must be readable by all.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
self=$(readlink -f "$0")

die() {
	echo "cluster.sh: $*" >&2
	exit 1
}

await() {
	local what=$1 end=$((SECONDS + 90))
	shift
	until "$@" >/dev/null 2>&1; do
		((SECONDS < end)) || die "timed out waiting for $what"
		sleep 0.1
	done
}

start() {
	mkdir -m 755 "$2"
	exec 3<&0
	env -i NODES="${NODES:-2}" PBS_EXEC="$(readlink -f "$1")" DIR="$(readlink -f "$2")" \
		setsid unshare --net --mount --uts --ipc --pid --fork --kill-child "$self" _init </dev/null >"$2/log" 2>&1 &
	until [[ -e $2/ready ]]; do
		kill -0 $! 2>/dev/null || die "the start failed: $(tail -20 "$2/log")"
		sleep 0.1
	done
}

# private DIR: let changes to DIR go no further than this cluster.
private() {
	mkdir -p "$DIR/overlay$1"/{upper,work}
	mount -t overlay -o "lowerdir=$1,upperdir=$DIR/overlay$1/upper,workdir=$DIR/overlay$1/work" overlay "$1"
}

conf() {
	printf '%s\n' PBS_SERVER=master "PBS_EXEC=$PBS_EXEC" PBS_HOME=/var/spool/pbs PBS_TMPDIR=/run/tmp PBS_CORE_LIMIT=0 \
		"PBS_START_SERVER=$1" "PBS_START_SCHED=$1" "PBS_START_COMM=$1" "PBS_START_MOM=$((1 - $1))"
}

# PID 1 of the cluster. When it dies, the kernel ends everything else inside.
init() {
	local stat id=61000 user n
	read -r -a stat </proc/self/stat # still the outer /proc
	echo "${stat[0]} ${stat[21]}" >"$DIR/init.pid"
	mount -t proc proc /proc
	cd "$DIR"
	mkdir -p overlay home
	mount -t tmpfs tmpfs overlay
	private /etc
	private /var/spool
	private /var/tmp # PBS keeps a file there. A tmpfs would hide a checkout or a PBS_EXEC below it
	private "$PBS_EXEC"
	chmod 4755 "$PBS_EXEC/sbin/pbs_iff"
	mkdir -p /var/spool/pbs
	mount -t tmpfs -o mode=755 tmpfs /var/spool/pbs
	mount -t tmpfs -o mode=755 tmpfs /run
	mkdir -m 1777 /run/tmp
	mount -t tmpfs tmpfs /dev/shm
	install -d -o postgres /run/postgresql

	printf '%s\n' "127.0.0.1 localhost" "10.78.0.254 master" >/etc/hosts
	for n in $(seq "$NODES"); do echo "10.78.0.$n node$n"; done >>/etc/hosts
	for user in alice bob; do
		sed -i "/^$user:/d" /etc/passwd /etc/group
		echo "$user:x:$((++id)):$id::$DIR/home/$user:/bin/bash" >>/etc/passwd
		echo "$user:x:$id:" >>/etc/group
		install -d -o $id -g $id "home/$user"
	done
	echo "PATH=\$PATH:$PBS_EXEC/bin" >/etc/profile.d/pbs.sh
	hostname master
	ip link set lo up
	ip link add br0 address 02:00:00:00:00:01 type bridge # or it changes as ports are added
	ip addr add 10.78.0.254/24 dev br0
	ip link set br0 up

	conf 1 >/etc/pbs.conf
	"$PBS_EXEC/libexec/pbs_postinstall" server "$("$PBS_EXEC/bin/qstat" --version | cut -d' ' -f3)" \
		"$PBS_EXEC" /var/spool/pbs postgres sameconf
	"$PBS_EXEC/libexec/pbs_init.d" start
	PATH=$PATH:$PBS_EXEC/bin
	await "the server" qstat -B
	qmgr -c "set server flatuid=true,job_history_enable=true"

	for n in $(seq "$NODES"); do
		unshare --net --uts --mount "$self" _node "node$n" &
		echo $! >"node$n.pid"
		await "node$n" test -e "node$n/up"
		ip link add "v$n" type veth peer name eth0 netns $!
		ip link set "v$n" master br0 up
		nsenter -t $! -n sh -c "ip link set lo up; ip addr add 10.78.0.$n/24 dev eth0; ip link set eth0 up"
		nsenter -t $! -n -u -m "$PBS_EXEC/libexec/pbs_init.d" start
		qmgr -c "create node node$n resources_available.ncpus=16"
	done
	await "the MoMs" sh -c "test \$(pbsnodes -a | grep -c 'state = free') = $NODES"
	touch ready
	cat <&3 >/dev/null &
	wait $!
}

# Holds the namespaces of one execution host.
node() {
	hostname "$1"
	mkdir -p "$DIR/$1/spool"
	conf 0 >"$DIR/$1/pbs.conf"
	mount --bind "$DIR/$1/pbs.conf" /etc/pbs.conf
	mount --bind "$DIR/$1/spool" /var/spool/pbs
	mount -t tmpfs -o mode=755 tmpfs /run
	mkdir -m 1777 /run/tmp
	mkdir -p "$DIR/$1/cron.d" /etc/cron.d
	cp -a /etc/profile.d "$DIR/$1"
	mount --bind "$DIR/$1/cron.d" /etc/cron.d
	mount --bind "$DIR/$1/profile.d" /etc/profile.d
	"$PBS_EXEC/libexec/pbs_postinstall" execution "$("$PBS_EXEC/bin/qstat" --version | cut -d' ' -f3)" \
		"$PBS_EXEC" /var/spool/pbs sameconf
	"$PBS_EXEC/libexec/pbs_habitat"
	# shellcheck disable=SC2016 # these are the MoM's keywords
	printf '%s\n' '$clienthost master' '$usecp *:/ /' '$min_check_poll 1' '$max_check_poll 5' \
		>/var/spool/pbs/mom_priv/config
	touch "$DIR/$1/up"
	exec sleep infinity
}

# Prints the pid of the cluster's init, if that very process is still there.
initpid() {
	local pid born stat
	read -r pid born <"$1/init.pid" && read -r -a stat <"/proc/$pid/stat" &&
		[[ ${stat[21]} == "$born" && ${stat[2]} != Z ]] && echo "$pid"
} 2>/dev/null

run() {
	local dir=$1 host=$2 user=$3 pid hop=() home=$1/home/$3
	shift 3
	pid=$(initpid "$dir") || die "$dir is not running"
	[[ $host == master ]] || hop=(nsenter -t "$(<"$dir/$host.pid")" -n -u -m)
	[[ $user != root ]] || home=$dir
	# shellcheck disable=SC2016 # expanded inside the cluster
	exec env -i HOME="$home" USER="$user" LOGNAME="$user" SHELL=/bin/bash PATH="$PATH" \
		nsenter -t "$pid" -n -m -u -i -p "${hop[@]}" setpriv --reuid "$user" --regid "$user" --init-groups \
		sh -c '. /etc/pbs.conf && PATH=$PATH:$PBS_EXEC/bin:$PBS_EXEC/sbin && cd && exec "$@"' sh "$@"
}

stop() {
	local pid
	pid=$(initpid "$1") || return 0
	kill -KILL "$pid"
	await "the cluster to end" sh -c "! test -e /proc/$pid/ns/net"
}

case ${1:-} in
start | run | stop) "$@" ;;
_init) init ;;
_node) node "$2" ;;
*) die "start, run or stop; see the head of this file" ;;
esac
