# packaging/dist runs nfpm in the staged root. There are no maintainer scripts and no
# configuration file: installing a package changes nothing until `gpulease setup` is run.
name: gpulease
version: ${PACKAGE_VERSION}
version_schema: none
release: "1"
arch: ${PACKAGE_ARCH}
section: admin
priority: optional
maintainer: ${PACKAGER}
description: |
  GPU assignment for Grid Engine, PBS and shared machines
  Gives each job GPUs of its own, and takes them back when the job ends.
  It needs no daemon and no change to the scheduler.
contents:
  - {src: usr/bin/*, dst: /usr/bin/}
  - {src: usr/libexec/gpulease, dst: /usr/libexec/gpulease, type: tree}
  - {src: usr/share/gpulease, dst: /usr/share/gpulease, type: tree}
  - {src: usr/share/doc/gpulease, dst: /usr/share/doc/gpulease, type: tree}
  - {src: usr/share/man/man1/*, dst: /usr/share/man/man1/}
  - {src: usr/share/bash-completion/completions/*, dst: /usr/share/bash-completion/completions/}
  - {src: usr/share/fish/vendor_completions.d/*, dst: /usr/share/fish/vendor_completions.d/}
  - {src: usr/share/zsh/site-functions/*, dst: /usr/share/zsh/vendor-completions/, packager: deb}
  - {src: usr/share/zsh/site-functions/*, dst: /usr/share/zsh/site-functions/, packager: rpm}
