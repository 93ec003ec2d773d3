//! A real Redis, attached in mid-run under load.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;

use crate::harness::{Process, Scratch, free_port, project, wait_until};
use crate::{Needs, trials_of_both_engines};

pub fn trials() -> Vec<Trial> {
    trials_of_both_engines![Needs::Redis; counts_equal_those_of_redis, a_wrong_spec_is_violated, a_command_is_refused_on_a_condition_inside_redis]
}

/// `cargo xtask test` installs Redis, and says where.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os("PLTRACE_REDIS").map(PathBuf::from)
}

struct LoadedRedis {
    _load: [Process; 2],
    server: Process,
    connection: BufReader<TcpStream>,
    scratch: Scratch,
}

impl LoadedRedis {
    fn start() -> Self {
        let (scratch, folder) =
            (Scratch::new(), folder().expect("PLTRACE_REDIS names the folder of redis-server"));
        let port = free_port().to_string();
        let mut command = Command::new(folder.join("redis-server"));
        command
            .args(["--bind", "127.0.0.1", "--port", &port, "--save", "", "--logfile", "redis.log"])
            .current_dir(scratch.path(""));
        let server = Process::start(&mut command);
        let connect = || TcpStream::connect(format!("127.0.0.1:{port}"));
        wait_until("Redis listens", || connect().is_ok());
        // One keeps its connections, and the other makes a new one for each command.
        let load = [["-c", "20", "-k", "1"], ["-c", "2", "-k", "0"]].map(|options| {
            let mut benchmark = Command::new(folder.join("redis-benchmark"));
            benchmark
                .args(["-h", "127.0.0.1", "-p", &port, "-t", "set,get", "-n", "5000000", "--csv"])
                .args(options);
            Process::start(benchmark.stderr(std::process::Stdio::null()))
        });
        let mut redis = Self { _load: load, server, connection: BufReader::new(connect().unwrap()), scratch };
        wait_until("the load has begun", || redis.counters()[0] > 1000);
        redis
    }

    fn ask(&mut self, command: &str) -> String {
        let mut reply = String::new();
        write!(self.connection.get_mut(), "{command}\r\n").unwrap();
        self.connection.read_line(&mut reply).unwrap();
        reply.trim().into()
    }

    /// The commands, connections and disconnections so far.
    fn counters(&mut self) -> [u64; 3] {
        self.connection.get_mut().write_all(b"INFO stats clients\r\n").unwrap();
        let mut header = String::new();
        self.connection.read_line(&mut header).unwrap();
        let mut info = String::new();
        self.connection
            .by_ref()
            .take(header[1..].trim().parse::<u64>().unwrap() + 2)
            .read_to_string(&mut info)
            .unwrap();
        let field = |name: &str| {
            info.lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse::<u64>().ok())
                .unwrap()
        };
        let connections = field("total_connections_received");
        [field("total_commands_processed"), connections, connections - field("connected_clients")]
    }

    /// The counters at two instants, with enough load between them.
    fn run_a_while(&mut self) -> [[u64; 3]; 2] {
        let (first, mut last) = (self.counters(), [0; 3]);
        wait_until("Redis has served enough", || {
            // Each question makes a log line, and those must fit in the pipe until the test reads them.
            std::thread::sleep(std::time::Duration::from_millis(200));
            last = self.counters();
            last[0] > first[0] + 100_000 && last[2] > first[2] + 200
        });
        [first, last]
    }
}

fn counts_equal_those_of_redis() {
    let mut redis = LoadedRedis::start();
    // This notes pltrace's counts at each instant at which Redis reports its own.
    let counting = r#"
        events { info() = { processCommand(c) } when (string(c->argv[0]->ptr) == "INFO") }
        state { int commands; int connections; int disconnections; }
        rules {
          command -> commands++; created -> connections++; released -> disconnections++;
          info -> log("{commands} {connections} {disconnections}");
        }"#;
    let spec = redis
        .scratch
        .write("counting.plv", format!("import {:?}; {counting}", project("specs/redis-clients.plv")));
    let mut monitor = Process::attach(redis.server.pid(), &spec, &[]);
    let ([first, last], report) = (redis.run_a_while(), monitor.interrupt());
    assert_eq!((report.status, &report.summary()["lost"]), (Some(0), &0.into()), "{:?}", report.summary());
    let logs = report.messages("log");
    let parse = |log: &str| log.split(' ').map(|count| count.parse::<u64>().unwrap()).collect::<Vec<_>>();
    let difference = |first: &[u64], last: &[u64]| {
        last.iter().zip(first).map(|(last, first)| last - first).collect::<Vec<_>>()
    };
    assert_eq!(difference(&parse(logs[0]), &parse(logs[logs.len() - 1])), difference(&first, &last));
    assert!(redis.server.is_alive());
}

fn a_wrong_spec_is_violated() {
    let redis = LoadedRedis::start();
    let wrong =
        std::fs::read_to_string(project("specs/redis-clients.plv")).unwrap().replace("\\ gone", "\\ !gone");
    let spec = redis.scratch.write("wrong.plv", wrong.replace("foreach (client)", "upon (created(client))"));
    let report = Process::attach(
        redis.server.pid(),
        &spec,
        &["--stop-on-violation".as_ref(), "--duration=60s".as_ref()],
    )
    .report();
    assert_eq!((report.status, report.messages("violation").len()), (Some(1), 1));
}

fn a_command_is_refused_on_a_condition_inside_redis() {
    let mut redis = LoadedRedis::start();
    let mut monitor = Process::attach(redis.server.pid(), &project("specs/redis-flush.plv"), &[]);
    let fill = |keys: u32| format!("MSET{}", String::from_iter((0..keys).map(|key| format!(" k{key} v"))));
    let script = [
        ("SELECT 5", "+OK"),
        (&fill(100), "+OK"),
        ("FLUSHDB", "+OK"),
        ("DBSIZE", ":0"),
        (&fill(101), "+OK"),
        ("FLUSHDB", "-ERR this database is too large to flush"),
        ("DBSIZE", ":101"),
    ];
    script.iter().for_each(|(command, reply)| assert_eq!(redis.ask(command), *reply));
    let report = monitor.interrupt();
    assert_eq!(
        (report.status, report.messages("violation").len(), report.messages("warning")),
        (Some(1), 1, vec![])
    );
    assert_eq!((redis.ask("FLUSHDB"), redis.ask("DBSIZE")), ("+OK".into(), ":0".into()));
}
