#!/bin/busybox sh
# Runs in a container: looks for the driver where the entry point of nvidia/cuda and NGC images does.
# That entry point does not count a directory of LD_LIBRARY_PATH that has "compat" in its name.
found=$(/sbin/ldconfig -p | /bin/busybox grep -F libcuda.so.1)
IFS=:
for directory in $LD_LIBRARY_PATH; do
    case $directory in *compat*) continue ;; esac
    [ -e "$directory/libcuda.so.1" ] && found=yes
done
if [ -n "$found" ] && [ -e /dev/nvidiactl ]; then echo "driver detected"; else echo "no driver"; fi
