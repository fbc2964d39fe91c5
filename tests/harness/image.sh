#!/bin/sh
# Packs a root file system from this machine's programs: image.sh busybox|tools EMPTY_FOLDER ARCHIVE
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
cd "$2"
chmod 755 .

add_program() {
    for file in "$1" $(ldd "$1" 2>/dev/null | grep -o '/[^ ]*'); do
        mkdir -p ".${file%/*}"
        cp --dereference --remove-destination "$file" ".$file"
    done
}

mkdir -p usr/bin etc root home/user
mkdir -m 1777 tmp
ln -s usr/bin bin
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n' >etc/passwd
printf 'root:x:0:\nuser:x:1000:\n' >etc/group
for applet in $(busybox --list); do
    ln -s busybox "usr/bin/$applet"
done
add_program "$(command -v busybox)"

if [ "$1" = tools ]; then
    core=$(git --exec-path)
    add_program "$(command -v bash)"
    add_program "$(command -v git)"
    add_program "$core/git-remote-http"
    ln -s git-remote-http ".$core/git-remote-https"
    ln -s /usr/bin/git ".$core/git"
    cp "$core"/git-sh-* "$core/git-submodule" ".$core"
    mkdir -p usr/share/git-core/templates
fi
tar --create --owner=0 --group=0 --file "$3" .
