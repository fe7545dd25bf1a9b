#!/bin/bash
# A disposable cell like demo/cell, made from the Open Cluster Scheduler 9 that is installed in $GPULEASE_OCS. Needs root.
#
#   cell check                                say what is missing here
#   cell start CELL [HOSTS]                   start the qmaster and HOSTS exec hosts (default 1)
#   cell run CELL [-h HOST] [-u USER] COMMAND...
#   cell stop CELL                            end every process of the cell; its files stay
#
# The daemons always listen on every address, so the cell gets its own network, mount, UTS
# and PID namespaces. Its hosts are "master" and "node1" to "nodeN".
# It has the users sgeadmin, alice and bob, in a private /etc/passwd, and
# its syslog is the socket CELL/syslog.
# With CELL_LEASH=1 the cell also ends when the standard input of "start" does.
# CELL must be readable by other users, and its path must hold no spaces.
set -euo pipefail
PATH=/usr/sbin:/usr/bin:/sbin:/bin
self=$(readlink -f "$0")

die() { echo "cell: $*" >&2; exit 1; }

# await WHAT COMMAND...: retry for up to 90 s.
await() {
	local what=$1 end=$((SECONDS + 90))
	shift
	until "$@" >/dev/null 2>&1; do
		((SECONDS < end)) || die "timed out waiting for $what"
		sleep 0.1
	done
}

# override FILE KEY=VALUE...: replace lines of a "key value" file.
override() {
	local file=$1 kv
	shift
	for kv; do sed -i "s|^${kv%%=*}[[:space:]].*|${kv%%=*} ${kv#*=}|" "$file"; done
}

check() {
	((!EUID)) || die "this needs root"
	[[ -x ${GPULEASE_OCS-}/util/arch && -x $GPULEASE_OCS/bin/$("$GPULEASE_OCS/util/arch")/sge_qmaster ]] ||
		die "no Open Cluster Scheduler is installed in '${GPULEASE_OCS-}'"
}

start() {
	local cell arch hosts=${2:-1} input=/dev/null deadline=$((SECONDS + 900))
	check
	mkdir "$1"
	cell=$(readlink -f "$1")
	arch=$("$GPULEASE_OCS/util/arch")
	[[ -z ${CELL_LEASH-} ]] || input=/dev/stdin
	cat >"$cell/env" <<-END
		export SGE_ROOT=$cell/sge SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445
		export PATH=$cell/sge/bin/$arch:$cell/bin:$PATH
	END
	env -i OCS="$(readlink -f "$GPULEASE_OCS")" ARCH="$arch" CELL="$cell" HOSTS="$hosts" ADMIN=sgeadmin LEASH="${CELL_LEASH-}" \
		setsid unshare --net --mount --uts --pid --fork --kill-child "$self" _init 3<"$input" </dev/null >"$cell/log" 2>&1 &
	local holder=$!
	until [[ -e $cell/ready ]]; do
		if ! kill -0 $holder 2>/dev/null || ((SECONDS > deadline)); then
			die "the start failed: $(tail -n 5 "$cell/log")"
		fi
		sleep 0.1
	done
}

# PID 1 of the cell. When it dies the kernel ends everything else inside.
# shellcheck disable=SC2153 # start passes these variables
init() {
	local pid stat i u
	read -r -a stat </proc/self/stat # still the outer /proc: outer pid and start time
	echo "${stat[0]} ${stat[21]}" >"$CELL/init.pid"
	mount -t proc proc /proc
	# shellcheck source=/dev/null
	. "$CELL/env"
	cd "$CELL"
	local common=$SGE_ROOT/default/common
	mkdir -p "$common" sge/{bin,utilbin}/"$ARCH" spool/{qmaster,execd} bin etc ns home tmp

	ln -s "$OCS"/bin/"$ARCH"/* sge/bin/"$ARCH"
	ln -s "$OCS"/utilbin/"$ARCH"/* sge/utilbin/"$ARCH"
	ln -s "$OCS"/{util,lib} sge
	mount -t tmpfs -o mode=755 run /run # no way to a system bus
	# Jobs get PATH=/usr/local/bin:/bin:/usr/bin; let them find qstat and friends there,
	# and our own commands once they are linked into CELL/bin.
	mkdir etc/bin
	ln -s "$OCS"/bin/"$ARCH"/q* "$CELL"/bin/{gpulease,qwrap} etc/bin
	mount -t overlay -o "lowerdir=$CELL/etc/bin:/usr/local/bin" overlay /usr/local/bin
	cp env "$common/settings.sh"

	{
		echo "127.0.0.1 localhost"
		echo "10.77.0.254 master"
		for ((i = 1; i <= HOSTS; i++)); do echo "10.77.0.$i node$i"; done
	} >etc/hosts
	mount --bind etc/hosts /etc/hosts
	hostname master
	ip link set lo up
	# Left alone, a bridge takes its address from its ports, and changes it under the hosts that came first.
	ip link add br0 address 02:00:00:00:00:01 type bridge
	ip addr add 10.77.0.254/24 dev br0
	ip link set br0 up

	cp /etc/passwd /etc/group etc
	i=61000
	for u in sgeadmin alice bob; do
		sed -i "/^$u:/d" etc/passwd etc/group
		echo "$u:x:$((++i)):$i::$CELL/home/$u:/bin/bash" >>etc/passwd
		echo "$u:x:$i:" >>etc/group
		install -d -o $i -g $i "home/$u"
	done
	mount --bind etc/passwd /etc/passwd
	mount --bind etc/group /etc/group
	mkdir dev
	mount -t tmpfs -o mode=755 dev dev
	find /dev -mindepth 1 -maxdepth 1 \( -type c -o -type l \) ! -name log -exec cp -a -t dev {} +
	ln -s "$CELL/syslog" dev/log
	for i in pts shm; do mkdir dev/$i && mount --rbind /dev/$i dev/$i; done
	mount --move dev /dev

	echo master >"$common/act_qmaster"
	echo ocs >"$common/cluster_name"
	# The installer's own defaults.
	local inst=$OCS/util/install_modules/inst_qmaster.sh
	# shellcheck disable=SC2034 # the installer's functions read these
	(
		set +u
		eval "$(sed -n '/^PrintBootstrap()/,/^}/p;/^PrintConf()/,/^}/p' "$inst")"
		ECHO=echo SGE_VERSION=9 ADMINUSER=$ADMIN CFG_DEFAULT_DOMAIN=none IGNORE_FQDN_DEFAULT=true SPOOLING_METHOD=classic SPOOLING_LIB=libspoolc
		SPOOLING_ARGS="$common;$CELL/spool/qmaster" SGE_ROOT_VAL=$SGE_ROOT QMDIR=$CELL/spool/qmaster PRODUCT_MODE=none
		CFG_EXE_SPOOL=$CELL/spool/execd MAILER=/bin/true XTERM=/usr/bin/xterm CFG_MAIL_ADDR=none CFG_GID_RANGE=62000-62500
		QLOGIN_COMMAND=builtin QLOGIN_DAEMON=builtin RLOGIN_COMMAND=builtin RLOGIN_DAEMON=builtin RSH_COMMAND=builtin RSH_DAEMON=builtin
		PrintBootstrap >"$common/bootstrap"
		PrintConf >etc/global
	)
	override etc/global load_report_time=2 loglevel=log_info
	chown -R "$ADMIN:" spool sge/default
	u=$SGE_ROOT/utilbin/$ARCH
	local admin=(setpriv --reuid "$ADMIN" --regid "$ADMIN" --clear-groups)
	"${admin[@]}" "$u/spoolinit" classic libspoolc "$common;$CELL/spool/qmaster" init
	"${admin[@]}" "$u/spooldefaults" configuration "$CELL/etc/global"
	"${admin[@]}" "$u/spooldefaults" complexes "$OCS/util/resources/centry"
	"${admin[@]}" "$u/spooldefaults" usersets "$OCS/util/resources/usersets"
	"${admin[@]}" "$u/spooldefaults" managers "$ADMIN"

	sge_qmaster
	await qmaster qconf -sh
	qconf -as master
	qconf -ssconf >etc/sched
	override etc/sched schedule_interval=0:0:1 flush_submit_sec=1 flush_finish_sec=1 \
		job_load_adjustments=NONE schedd_job_info=true
	qconf -Msconf etc/sched

	local nodes=() tmpdirs=$CELL/tmp
	for ((i = 1; i <= HOSTS; i++)); do
		nodes+=("node$i")
		# An execd removes a job's TMPDIR when its own last task ends, so no two hosts may share one.
		mkdir -m 1777 "tmp/node$i"
		tmpdirs+=",[node$i=$CELL/tmp/node$i]"
		unshare --net --uts sh -c "hostname node$i; touch ns/up$i; exec sleep infinity" &
		pid=$!
		echo $pid >"ns/node$i"
		await "node$i" test -e "ns/up$i"
		ip link add "v$i" type veth peer name eth0 netns $pid
		ip link set "v$i" master br0 up
		nsenter -t $pid -n sh -c "ip link set lo up; ip addr add 10.77.0.$i/24 dev eth0; ip link set eth0 up"
		qconf -ah "node$i"
		qconf -as "node$i"
		if ((i > 1)); then # hosts share a process table, and a shepherd kills whatever has its job's group
			echo "gid_range $((20000 + 200 * i))-$((20199 + 200 * i))" >"etc/node$i"
			qconf -Aconf "etc/node$i"
		fi
		nsenter -t $pid -n -u sge_execd &
	done

	qconf -sq >etc/queue # with no name: the template
	override etc/queue qname=all.q "hostlist=${nodes[*]}" slots=16 load_thresholds=NONE \
		shell=/bin/sh shell_start_mode=unix_behavior pe_list=NONE tmpdir="$tmpdirs"
	qconf -Aq etc/queue
	# shellcheck disable=SC2317 # await calls it
	up() { [[ $(qselect | wc -l) == "$HOSTS" && -z $(qselect -qs u 2>/dev/null) ]]; }
	await "exec hosts" up
	qconf -mattr exechost complex_values slots=999 "${nodes[@]}" # 9.1 gives a new host one for each core
	touch ready
	# Both waits also reap the orphans.
	if [[ $LEASH ]]; then
		cat <&3 >/dev/null &
		wait $!
	else
		while :; do sleep 3600 & wait || true; done
	fi
}

# Prints the pid of the cell's init, if that very process is still there.
initpid() {
	local pid born stat
	read -r pid born <"$1/init.pid" && read -r -a stat <"/proc/$pid/stat" &&
		[[ ${stat[21]} == "$born" && ${stat[2]} != Z ]] && echo "$pid"
} 2>/dev/null

run() {
	local cell pid host=master user='' as=() dir
	cell=$(readlink -f "$1")
	shift
	while [[ $1 == -[hu] ]]; do
		if [[ $1 == -h ]]; then host=$2; else user=$2; fi
		shift 2
	done
	pid=$(initpid "$cell") || die "$cell is not running"
	local at=/proc/$pid
	[[ $host == master ]] || at=/proc/$pid/root/proc/$(<"$cell/ns/$host")
	local enter=(-t "$pid" -m -p "--net=$at/ns/net" "--uts=$at/ns/uts")
	dir=$cell/home
	if [[ $user ]]; then
		as=(setpriv --reuid "$user" --regid "$user" --init-groups)
		dir=$dir/$user
	fi
	user=${user:-$(id -un)}
	# shellcheck disable=SC2016 # for the inner shell
	exec env -i HOME="$dir" USER="$user" LOGNAME="$user" SHELL=/bin/bash PATH="$PATH" TERM="${TERM:-dumb}" \
		nsenter "${enter[@]}" "${as[@]}" sh -c '. "$0/env" && cd && exec "$@"' "$cell" "$@"
}

stop() {
	local pid
	pid=$(initpid "$1") || return 0
	kill -KILL "$pid"
	# shellcheck disable=SC2317 # await calls it
	gone() { ! initpid "$1"; }
	await "the cell to end" gone "$1"
}

case ${1:-} in
check | start | run | stop) "$@" ;;
_init) init ;;
*) sed -n '2,7s/^# \?//p' "$self" >&2; exit 2 ;;
esac
