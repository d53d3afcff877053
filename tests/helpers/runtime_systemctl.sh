#!/bin/sh
# systemctl for a scratch host: one unit, whose daemon is the real containerd. The daemon runs in
# namespaces of its own, where the host's /etc, /run and /var are the scratch host's.
root=${0%/usr/bin/systemctl}
state=$root/systemd
for unit; do :; done

is_running() {
    [ -f "$state/pid" ] && grep -qs '^State:.[^Z]' "/proc/$(cat "$state/pid")/status"
}

stop() {
    if is_running; then kill -KILL "$(cat "$state/pid")"; fi
    for _ in $(seq 500); do is_running || break; sleep 0.01; done
    rm -f "$state/pid"
}

start() {
    setsid unshare --map-root-user --mount --net sh -ec '
        for directory in opt etc run var; do mount --bind "$1/$directory" "/$directory"; done
        cd /
        exec "$1/usr/bin/containerd" $2' - "$root" "$(cat "$state/arguments")" \
        </dev/null >"$state/log" 2>&1 &
    echo $! >"$state/pid"
    for _ in $(seq 3000); do
        grep -qs 'successfully booted' "$state/log" && return
        is_running || break
        sleep 0.01
    done
    echo "Job for $unit failed because the control process exited with error code." >&2
    return 1
}

case $1 in
show)
    if [ -f "$state/$unit" ]; then
        echo LoadState=loaded
        if is_running; then
            echo ActiveState=active
        elif [ -f "$state/pid" ]; then
            echo ActiveState=failed
        else
            echo ActiveState=inactive
        fi
        cat "$state/$unit"
    else
        echo LoadState=not-found
    fi
    ;;
start) start ;;
stop) stop ;;
restart)
    echo "$unit" >>"$state/restarts"
    stop
    rm -f "$state/log"
    if [ -f "$state/before-start" ]; then . "$state/before-start"; fi
    start
    ;;
esac
