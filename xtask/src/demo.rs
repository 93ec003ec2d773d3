//! `cargo xtask demo`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::child::Child;
use crate::tools;

pub fn run(shell: &Shell) -> Result<()> {
    catch_the_mail_system(shell, &tools::pltrace(shell)?)
}

pub fn catch_the_mail_system(shell: &Shell, pltrace: &Path) -> Result<()> {
    let (jdk, database) = (tools::jdk(shell)?, tools::unpacked(shell, "h2", &["libh2-java"], false)?);
    let (scratch, sender) = (shell.create_temp_dir()?, tools::program(shell, "examples/mail/sender.c", &[])?);
    let (spool, queue) = (scratch.path(), scratch.path().join("queue"));
    cmd!(shell, "{jdk}/bin/javac -d {spool} examples/mail/FrontEnd.java examples/mail/Blocklist.java")
        .quiet()
        .run()?;
    cmd!(shell, "mkfifo {queue}").quiet().run()?;
    let _spooler = Child::start(
        &mut cmd!(
            shell,
            "xargs --no-run-if-empty --max-args=1 --max-procs=4 --delimiter='\n' --arg-file {queue} {sender}"
        )
        .into(),
    )?;
    let mut front = Child::start(
        &mut cmd!(shell, "{jdk}/bin/java -cp {spool}:{database}/usr/share/java/h2.jar FrontEnd {spool}")
            .into(),
    )?;
    front.line()?;

    let (pid, user) = (front.pid(), cmd!(shell, "id -un").read()?);
    let attach = tools::as_root(shell, pltrace)?.args([
        "attach",
        "--spec",
        "specs/mail.plv",
        "--pid",
        &format!("front={pid}"),
    ]);
    let attach = attach.args([
        "--exe",
        &format!("sender={}", sender.display()),
        "--user",
        &user,
        "--stop-on-violation",
        "--duration",
        "1m",
    ]);
    eprintln!(
        "\nA mail system is running. In every third mailing, someone unsubscribes after it has been prepared.\n\n$ {attach}"
    );
    let mut monitor = Command::from(attach).spawn()?;
    let mut mailings = ["", "", "block-late"].into_iter().cycle();
    let status = loop {
        std::thread::sleep(Duration::from_millis(300));
        match monitor.try_wait()? {
            Some(status) => break status,
            None => _ = front.ask(mailings.next().unwrap_or_default())?,
        }
    };
    ensure!(status.code() == Some(1), "pltrace should have found a violation, but ended with {status}");
    Ok(())
}
