# What `pltrace serve` watches. See /usr/share/doc/pltrace/service.md.
# After a change: pltrace serve --check && systemctl reload pltrace

specs:
#  requests:
#    file: /usr/share/pltrace/specs/nginx-requests.plv
#    target: { unit: nginx.service }
#
#  mail:
#    file: /usr/share/pltrace/specs/mail.plv
#    components:
#      front: { main_class: FrontEnd, user: mail }
#      sender: { exe: /usr/lib/mail/sender, user: mail }

# To have the specs checked on another host:
#nats:
#  servers: [tls://nats.example.com:4222]
#  credentials: /etc/pltrace/tracer.creds
