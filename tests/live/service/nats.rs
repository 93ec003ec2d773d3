//! A NATS server of a test's own.

use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::debian::unpacked;
use crate::harness::{Process, Scratch, free_port};

pub struct Nats {
    pub process: Process,
    pub port: u16,
    pub scratch: Scratch,
}

pub fn program() -> String {
    unpacked("usr/sbin/nats-server").display().to_string()
}

fn token(issuer: &KeyPair, subject: &KeyPair, claims: Value) -> String {
    let body = json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "name": "test", "nats": claims});
    let signed = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), body]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

impl Nats {
    pub fn start() -> Self {
        Self::start_with(Command::new(program()), "127.0.0.1", Scratch::new(), "")
    }

    pub fn start_with(command: Command, address: &str, scratch: Scratch, more: &str) -> Self {
        let port = free_port();
        scratch.write(
            "nats.conf",
            format!("listen: {address}:{port}\njetstream {{ store_dir: store }}\n{more}"),
        );
        let mut nats = Self { process: Process::start(&mut Command::new("true")), port, scratch };
        nats.restart(command);
        nats
    }

    pub fn restart(&mut self, mut command: Command) {
        self.process = Process::start(
            command.args(["--config", "nats.conf"]).current_dir(self.scratch.path("")).stderr(Stdio::null()),
        );
    }

    /// It wants TLS with `client.pem`, and `user.creds`.
    pub fn start_guarded() -> Self {
        let (scratch, new) =
            (Scratch::new(), "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2");
        let signed =
            "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        scratch.shell(&format!(
            "umask 077; for name in ca other; do {new} -subj /CN=$name -keyout $name.key -out $name.pem; done
            for name in server client; do {new} -subj /CN=$name -keyout $name.key -out $name.pem {signed}; done"
        ));
        let (operator, system, account, user) =
            (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account(), KeyPair::new_user());
        let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "imports": -1, "exports": -1, "wildcards": true});
        let mut storing = limits.clone();
        ["mem_storage", "disk_storage", "streams", "consumer"]
            .into_iter()
            .for_each(|limit| storing[limit] = (-1).into());
        let preload = |key: &KeyPair, limits| {
            format!(
                "{}: {}",
                key.public_key(),
                token(&operator, key, json!({"type": "account", "version": 2, "limits": limits}))
            )
        };
        let (jwt, seed) = (
            token(
                &account,
                &user,
                json!({"type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1}),
            ),
            user.seed().unwrap(),
        );
        let block =
            |name: &str, text: &str| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
        scratch.write("user.creds", block("NATS USER JWT", &jwt) + &block("USER NKEY SEED", &seed));
        let more = format!(
            "tls {{ cert_file: server.pem, key_file: server.key, ca_file: ca.pem, verify: true }}
            operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{\n{}\n{}\n}}",
            token(&operator, &operator, json!({"type": "operator", "version": 2})),
            system.public_key(),
            preload(&system, limits),
            preload(&account, storing),
        );
        Self::start_with(Command::new(program()), "127.0.0.1", scratch, &more)
    }

    /// The `nats` line of a host on loopback.
    pub fn settings(&self, host: &str, more: &str) -> String {
        format!("nats: {{ servers: 127.0.0.1:{}, host: {host}, {more} }}\n", self.port)
    }
}
