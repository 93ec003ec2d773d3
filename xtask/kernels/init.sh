#!/busybox sh
# shellcheck shell=dash
# The first program of a test machine: it takes the host's files, read-only, and runs /tests in them.
set -e
/busybox --install -s /
export PATH=/
for module in /modules/*; do insmod "$module"; done
mkdir /host
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=524288,cache=loose host /host
mount -t proc none /host/proc
mount -t sysfs none /host/sys
mount -t devtmpfs none /host/dev
mkdir /host/dev/pts
mount -t devpts none /host/dev/pts
mount -t tmpfs none /host/run
cp /tests /busybox /host/run
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run
exec /switch_root /host /bin/sh -c "sh -e /run/tests && echo 'All tests passed on Linux $(uname -r)'; /run/busybox poweroff -f"
