#!/bin/sh
# Becomes systemd, as the first process of new namespaces. Its root is the host's, with every change kept in memory,
# and with no unit that could touch the host's kernel. $1 is an empty folder, and $2 one that it is to see as /opt/test.
set -eu
mount -t tmpfs none "$1"
cd "$1"
mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work none root
cd root
mkdir -p opt/test
cp -a "$2/." opt/test
rm -rf etc/systemd/system lib/systemd/system/*.wants lib/systemd/system-generators usr/sbin/policy-rc.d
rm -f etc/dpkg/dpkg.cfg.d/* lib/systemd/system/systemd-remount-fs.service
mkdir -p etc/systemd/system
printf '[Unit]\nWants=systemd-journald.service\nAfter=systemd-journald.service\n' > etc/systemd/system/test.target
echo 0123456789abcdef0123456789abcdef > etc/machine-id
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n' > etc/systemd/journald.conf
ln -s /dev/null etc/systemd/system/systemd-journald-audit.socket
mount -t proc none proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro none sys
mount -t cgroup2 none sys/fs/cgroup
for folder in dev run tmp; do mount -t tmpfs -o mode=755 none "$folder"; done
chmod 1777 tmp
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir dev/pts dev/shm old
mount -t devpts -o newinstance,ptmxmode=666 none dev/pts
ln -s pts/ptmx dev/ptmx
pivot_root . old
umount --lazy /old
ip link set lo up
exec env -i container=test /lib/systemd/systemd --unit=test.target --log-target=journal
