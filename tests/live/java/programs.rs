//! The Java specs of `specs/`, on Debian's Tomcat and H2 and on a great many iterators.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use libtest_mimic::Trial;
use serde_json::json;

use super::Java;
use crate::debian::unpacked;
use crate::harness::{Process, Report, free_port, pltrace, project, wait_until};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java; tomcat_answers_each_request_once, h2_statements_are_not_used_after_a_close, ten_million_iterators_leave_nothing_behind]
}

fn tomcat_answers_each_request_once() {
    let (java, port) = (Java::new(17), free_port());
    let home = unpacked("usr/share/tomcat10");
    java.scratch.shell("mkdir -p conf webapps/ROOT; echo text > webapps/ROOT/page.txt");
    let name = "<servlet-name>files</servlet-name>";
    let servlet = format!(
        "<servlet>{name}<servlet-class>org.apache.catalina.servlets.DefaultServlet</servlet-class></servlet>"
    );
    let mapping = format!("<servlet-mapping>{name}<url-pattern>/</url-pattern></servlet-mapping>");
    java.scratch.write("conf/web.xml", format!("<web-app>{servlet}{mapping}</web-app>"));
    let host = r#"<Engine name="Catalina" defaultHost="localhost"><Host name="localhost"/></Engine>"#;
    java.scratch.write("conf/server.xml", format!(r#"<Server port="-1"><Service name="Catalina"><Connector address="127.0.0.1" port="{port}"/>{host}</Service></Server>"#));
    let mut command = Command::new(home.join("bin/catalina.sh"));
    command
        .arg("run")
        .env("CATALINA_BASE", java.scratch.path(""))
        .env("JAVA_HOME", java.tool(".."))
        .stderr(Stdio::null());
    let tomcat = Process::start(&mut command);
    // The answers to five requests on one connection.
    let get = |path: &str| {
        let (mut stream, mut answers) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
        let request = |number| {
            format!(
                "GET {path} HTTP/1.1\r\nHost: test\r\n{}\r\n",
                if number == 5 { "Connection: close\r\n" } else { "" }
            )
        };
        stream.write_all((1..=5).map(request).collect::<String>().as_bytes()).ok()?;
        stream.read_to_string(&mut answers).ok().map(|_| answers.matches("HTTP/1.1 ").count())
    };
    wait_until("Tomcat answers", || get("/page.txt") == Some(5));
    let spec = project("specs/tomcat-requests.plv");
    let counted = java.spec(&format!("import {spec:?}; rules {{ head(_, 404) -> log(\"absent\"); }}"));

    // Under a steady load for one page, requests for another are counted exactly.
    let is_over = AtomicBool::new(false);
    let report = std::thread::scope(|scope| {
        let load = [(); 2].map(|()| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    assert_eq!(get("/page.txt"), Some(5))
                }
            })
        });
        let outcome = std::panic::catch_unwind(|| {
            let mut monitor = Process::attach(tomcat.pid(), &counted, &[]);
            (0..100).for_each(|_| assert_eq!(get("/absent"), Some(5)));
            monitor.interrupt()
        });
        is_over.store(true, Ordering::Relaxed);
        load.into_iter().for_each(|thread| thread.join().unwrap());
        outcome.unwrap()
    });
    assert_eq!((report.status, report.messages("log").len()), (Some(0), 500));

    let mut monitor = Process::attach(tomcat.pid(), &spec, &[]);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| (0..250).for_each(|_| assert_eq!(get("/page.txt"), Some(5)))))
    });
    let report = monitor.interrupt();
    assert_eq!(
        (report.status, &report.summary()["counts"]),
        (Some(0), &json!({"received": 5000, "head": 5000, "served": 5000}))
    );
}

fn h2_statements_are_not_used_after_a_close() {
    let java = Java::with_target(17, "Database");
    let classes = std::env::join_paths([java.scratch.path(""), unpacked("usr/share/java/h2.jar")]).unwrap();
    let run = |arguments: &[&str]| {
        let mut command = pltrace();
        command
            .args(["run", "--format=json", "--spec"])
            .arg(project("specs/jdbc-statements.plv"))
            .arg("--output")
            .arg(java.scratch.path("results"));
        let output = command.args(java.arguments("-cp")).arg(&classes).args(arguments).output().unwrap();
        Report::new(output.status.code(), &std::fs::read_to_string(java.scratch.path("results")).unwrap())
    };
    let report = run(&["Database"]);
    assert_eq!(
        (report.status, &report.summary()["counts"]),
        (Some(0), &json!({"created": 1002, "executed": 1001, "closed": 1001, "disconnected": 1001}))
    );
    let after = |closer| format!("a statement was executed after {closer} had been closed");
    assert_eq!(run(&["Database", "misuse"]).messages("violation"), ["it", "its connection"].map(after));
}

fn ten_million_iterators_leave_nothing_behind() {
    let java = Java::with_target(17, "Iterators");
    let mut target = Process::when_ready(
        Command::new(java.tool("java"))
            .args(["-Xmx64m", "-Xmn2m", "-XX:+UseSerialGC", "-cp"])
            .arg(java.scratch.path(""))
            .arg("Iterators"),
    );
    let mut monitor = Process::attach(
        target.pid(),
        &project("specs/fail-safe-iterator.plv"),
        &["--engine=inline".as_ref(), "--buffer=4".as_ref()],
    );
    let mut peak_after = |millions: u32| {
        (0..millions).for_each(|_| _ = target.ask("1000000"));
        procfs::process::Process::new(monitor.pid() as i32).unwrap().status().unwrap().vmhwm.unwrap() / 1024
    };
    let (early, late) = (peak_after(2), peak_after(8));
    println!("pltrace needed {early} MB for two million iterators, and {late} MB for ten");
    // Keeping them all would take gigabytes.
    assert!(late < 2 * early.max(100), "{early} MB, then {late} MB");
    target.ask("0");
    let report = monitor.interrupt();
    assert_eq!(
        (report.messages("violation").len(), &report.summary()["lost"]),
        (1, &json!(0)),
        "{}",
        report.summary()
    );
    assert!(report.summary()["counts"]["create"].as_u64().unwrap() > 10_000_000);
}
