//! Debian's own SQLite, nginx and PostgreSQL, stripped as they ship, under load.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use libtest_mimic::Trial;
use nix::sys::signal::Signal;

use crate::harness::{Process, Report, Scratch, free_port, pltrace, project, text, wait_until};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Debian; sqlite_steps_only_prepared_statements, nginx_answers_and_frees_each_request_once, postgresql_ends_each_transaction_but_a_prepared_one]
}

/// `cargo xtask test` unpacks the packages, and says where.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os("PLTRACE_DEBIAN").map(PathBuf::from)
}

pub fn unpacked(path: &str) -> PathBuf {
    folder().expect("PLTRACE_DEBIAN names the folder of the unpacked packages").join(path)
}

fn with_libraries(mut command: Command) -> Command {
    command.env(
        "LD_LIBRARY_PATH",
        std::env::join_paths(["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(unpacked)).unwrap(),
    );
    command
}

fn count(report: &Report, event: &str) -> u64 {
    report.summary()["counts"][event].as_u64().unwrap()
}

fn sqlite_steps_only_prepared_statements() {
    let scratch = Scratch::new();
    let run = |program: PathBuf, input: String| {
        let mut command = with_libraries(pltrace());
        command
            .args(["run", "--format=json", "--spec"])
            .arg(project("specs/sqlite-statements.plv"))
            .arg("--output")
            .arg(scratch.path("results"));
        let status = command
            .arg(program)
            .stdin(std::fs::File::open(scratch.write("input", input)).unwrap())
            .stdout(Stdio::null())
            .status()
            .unwrap();
        Report::new(status.code(), &std::fs::read_to_string(scratch.path("results")).unwrap())
    };
    // Full-text search reads blobs, and a change of the schema prepares statements anew.
    let schema =
        "create table sale(id integer primary key, item); create virtual table words using fts5(text);\n";
    let round = |n| {
        format!(
            "insert into sale values({n}, 'tea'); insert into words values('green tea {n}'); select count(*) from words('tea');\n"
        )
    };
    let script = schema.to_owned()
        + &(0..2000).map(round).collect::<String>()
        + "create index by_item on sale(item);\nvacuum;\n.dump\n";
    let report = run(unpacked("usr/bin/sqlite3"), script);
    assert_eq!(
        (report.status, &report.summary()["lost"]),
        (Some(0), &0.into()),
        "{:?}",
        report.lines.first()
    );
    assert!(
        count(&report, "prepared") >= 6000
            && count(&report, "stepped") > 8000
            && count(&report, "foundBlob") > 0
    );
    assert_eq!(count(&report, "seekingBlob"), count(&report, "foundBlob"));

    let faulty = r#"
        int sqlite3_open(const char *, void **), sqlite3_step(void *), sqlite3_finalize(void *);
        int sqlite3_prepare_v2(void *, const char *, int, void **, void *);
        int main(void) {
            void *database, *statement;
            sqlite3_open(":memory:", &database);
            sqlite3_prepare_v2(database, "select 1", -1, &statement, 0);
            sqlite3_step(statement);
            sqlite3_finalize(statement);
            sqlite3_step(statement);
        }"#;
    std::os::unix::fs::symlink(
        unpacked("usr/lib/x86_64-linux-gnu/libsqlite3.so.0"),
        scratch.path("libsqlite3.so"),
    )
    .unwrap();
    let report = run(scratch.build("faulty", faulty, "-L. -lsqlite3"), String::new());
    assert_eq!(
        (report.status, report.messages("violation").len(), count(&report, "stepped")),
        (Some(1), 1, 2)
    );
}

/// A server that ends its children when it is told to stop, which a plain kill would leave behind.
struct Server(Process);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.signal(Signal::SIGINT);
        self.0.finish();
    }
}

fn nginx_answers_and_frees_each_request_once() {
    let (scratch, port) = (Scratch::new(), free_port());
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    let server = format!("listen 127.0.0.1:{port} reuseport; root .; location /drop {{ return 444; }}");
    scratch.write("nginx.conf", format!("daemon off; user root; worker_processes 4; pid pid; events {{}} http {{ access_log off; {folders} server {{ {server} }} }}"));
    scratch.write("page", "text");
    scratch.shell(&format!("cp '{}' .", unpacked("usr/sbin/nginx").display()));
    let mut command = with_libraries(Command::new(scratch.path("nginx")));
    let _server = Server(Process::start(
        command.args(["-c", "nginx.conf", "-e", "errors", "-p"]).arg(scratch.path("")),
    ));
    let connect = || TcpStream::connect(("127.0.0.1", port));
    // Five requests share each connection.
    let get = |path: &str| {
        let (mut stream, mut answers) = (connect().unwrap(), String::new());
        let request = |last: bool| {
            format!(
                "GET {path} HTTP/1.1\r\nHost: test\r\n{}\r\n",
                if last { "Connection: close\r\n" } else { "" }
            )
        };
        stream.write_all((1..=5).map(|number| request(number == 5)).collect::<String>().as_bytes()).unwrap();
        _ = stream.read_to_string(&mut answers);
        answers.matches("HTTP/1.1 ").count()
    };
    wait_until("nginx listens", || connect().is_ok());
    assert_eq!(get("/page"), 5);

    let pids = scratch.write("pids.plv", format!("import {:?}; state {{ boolean[] workers; }} rules {{ created(_) \\ !($pid in workers) -> workers[$pid] := true, log($pid); }}", project("specs/nginx-requests.plv")));
    let mut command = pltrace();
    let mut monitor = Process::ready(
        command.args(["attach", "--format=json", "--spec"]).arg(pids).arg("--exe").arg(scratch.path("nginx")),
    );
    std::thread::scope(|scope| {
        for path in ["/page", "/page", "/absent", "/"] {
            scope.spawn(move || (0..250).for_each(|_| assert_eq!(get(path), 5)));
        }
    });
    assert_eq!(get("/drop"), 0);
    let report = monitor.interrupt();
    assert_eq!(["created", "header", "freed"].map(|event| count(&report, event)), [5001, 5000, 5001]);
    assert_eq!(
        (report.messages("violation"), report.messages("log").len()),
        (vec!["a request was freed without a header"], 4)
    );
}

fn postgresql_ends_each_transaction_but_a_prepared_one() {
    let (scratch, port) = (Scratch::new(), free_port().to_string());
    let programs = std::fs::read_dir(unpacked("usr/lib/postgresql"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path()
        .join("bin");
    // PostgreSQL refuses to run as root.
    let command = |program: &str, arguments: &[&str]| {
        let mut command = with_libraries(Command::new("unshare"));
        command.args(["--map-user=65534", "--map-group=65534"]).arg(programs.join(program)).args(arguments);
        command
            .env("PGDATA", scratch.path("data"))
            .env("PGHOST", "127.0.0.1")
            .env("PGPORT", &port)
            .env("PGDATABASE", "postgres")
            .env("LC_ALL", "C");
        command
    };
    let run = |program: &str, arguments: &[&str]| {
        let output = command(program, arguments).output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
    };
    run("initdb", &["--no-sync", "--auth=trust"]);
    let settings = [
        "--listen_addresses=127.0.0.1",
        "--unix_socket_directories=",
        "--fsync=off",
        "--autovacuum=off",
        "--max_prepared_transactions=2",
    ];
    let server = Server(Process::start(command("postgres", &settings).stderr(Stdio::null())));
    wait_until("PostgreSQL is ready", || command("pg_isready", &["--quiet"]).status().unwrap().success());
    run("pgbench", &["--initialize"]);

    let spec = project("specs/postgresql-transactions.plv");
    let mut monitor = Process::attach(server.0.pid(), &spec, &[]);
    run("pgbench", &["--client=4", "--transactions=500", "--no-vacuum"]);
    run("psql", &["--no-psqlrc", "--command=begin; rollback"]);
    let report = monitor.interrupt();
    assert_eq!(
        (report.status, count(&report, "aborted"), count(&report, "started")),
        (Some(0), 1, count(&report, "committed") + 1)
    );
    // Each connection also has one of its own, and pgbench asks a few questions first.
    assert!((2000..2020).contains(&count(&report, "committed")), "{:?}", report.summary());

    let mut monitor = Process::attach(server.0.pid(), &spec, &[]);
    run(
        "psql",
        &["--no-psqlrc", "--command=begin; prepare transaction 'half'", "--command=commit prepared 'half'"],
    );
    let report = monitor.interrupt();
    assert_eq!((report.status, report.messages("violation").len()), (Some(1), 1));
    assert!(report.messages("violation")[0].contains("neither committed nor aborted"));
}
