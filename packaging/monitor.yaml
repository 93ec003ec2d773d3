# What `pltrace monitor` checks for other hosts. See /usr/share/doc/pltrace/hosts.md.
# To start it: systemctl enable --now pltrace-monitor

specs:
#  mail:
#    file: /usr/share/pltrace/specs/mail.plv

#nats:
#  servers: [tls://nats.example.com:4222]
#  credentials: /etc/pltrace/monitor.creds
#  max_skew: 5ms
