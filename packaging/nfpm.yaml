# dist.sh sets ARCH, VERSION and STAGE.
name: nomad-driver-leaf
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The nomad-driver-leaf authors
license: MPL-2.0
description: |
  Nomad task driver that gives tasks their Consul certificates as files
  It writes a task's Consul service certificate, key and roots before the task
  starts, and keeps them fresh until it ends.
rpm:
  buildhost: localhost
overrides:
  deb:
    scripts:
      postinstall: packaging/deb-postinst.sh
      postremove: packaging/deb-postrm.sh
contents:
  - src: ${STAGE}/nomad-driver-leaf
    dst: /usr/bin/nomad-driver-leaf
    expand: true
    file_info: { mode: 0755 }
  # plugin_dir, under the data_dir that Nomad's own packages configure.
  - src: /usr/bin/nomad-driver-leaf
    dst: /opt/nomad/data/plugins/nomad-driver-leaf
    type: symlink
    packager: rpm
    file_info: { mode: 0777 }
  # Not in /etc/nomad.d: enabling a driver is the operator's decision.
  - src: ${STAGE}/leaf.hcl
    dst: /usr/share/nomad-driver-leaf/leaf.hcl
    expand: true
    file_info: { mode: 0644 }
  - src: ${STAGE}/LICENSE.txt
    dst: /usr/share/doc/nomad-driver-leaf/copyright
    expand: true
    file_info: { mode: 0644 }
