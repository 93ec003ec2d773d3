//! Awkward classes, objects and threads.

use std::io::Read;

use libtest_mimic::Trial;
use pltrace_agent::classfile::{
    ABSTRACT, ClassFile, Hook, Local, NATIVE, Rewriter, STATIC, descriptor, hook_class_file,
};
use pltrace_agent::protocol::{CONSTRUCTOR, Moment};

use super::Java;
use crate::cases::{Expected, verify};
use crate::harness::{Process, Report, pltrace, text};
use crate::{Needs, debian, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Java;
        every_method_of_large_libraries_verifies_with_hooks,
        damaged_class_files_never_crash_the_agent,
        a_class_file_of_java_1_is_hooked,
        a_method_near_the_size_limit_is_hooked_or_named,
        a_named_module_is_hooked,
        a_running_frame_has_no_return_but_its_calls_are_seen,
        objects_with_one_identity_hash_stay_apart,
        virtual_threads_have_ids_of_their_own,
        every_runnable_can_be_watched_among_virtual_threads,
        a_lambda_that_is_a_key_makes_the_run_inconclusive,
    ]
}

fn verify_main(java: &Java, spec: &str, words: &str) {
    verify(
        &java.scratch,
        (&java.spec(spec), &java.arguments(words)),
        &Expected::default(),
        (pltrace(), "auto"),
    );
}

fn run_main(java: &Java, spec: &str) -> Report {
    let output = pltrace()
        .args(["run", "--format=json", "--spec"])
        .arg(java.spec(spec))
        .args(java.arguments("Main"))
        .output()
        .unwrap();
    Report::new(output.status.code(), &text(&output.stdout))
}

/// With every kind of hook in every method, each passing all that it can.
fn with_all_hooks(bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let class = ClassFile::parse(bytes)?;
    let mut rewriter = Rewriter::new(&class, "Hooks");
    for method in class.methods.iter().filter(|method| method.flags & (ABSTRACT | NATIVE) == 0) {
        let hook = |moment| {
            let parameters = descriptor::parameters(method.descriptor).take(14).enumerate();
            let mut values =
                Vec::from_iter(parameters.map(|(position, parameter)| {
                    (Local::Parameter(position), descriptor::letter(parameter))
                }));
            let result = if moment == Moment::Throw {
                b'L'
            } else {
                descriptor::letter(descriptor::result(method.descriptor))
            };
            values.extend(
                (method.flags & STATIC == 0 && (method.name != CONSTRUCTOR || moment != Moment::Entry))
                    .then_some((Local::This, b'L')),
            );
            values.extend((moment != Moment::Entry && result != b'V').then_some((Local::Outcome, result)));
            values.sort_by_key(|&(_, letter)| letter == b'L');
            Hook { moment, site: 1, values, may_deny: moment == Moment::Entry && method.name != CONSTRUCTOR }
        };
        let hooks = [Moment::Entry, Moment::Return, Moment::Throw].map(hook);
        _ = rewriter.add(method, &hooks[..if method.name == CONSTRUCTOR { 2 } else { 3 }]);
    }
    Some((class.name.into(), rewriter.finish().unwrap_or(bytes.into())))
}

fn class_files(jar: &str) -> Vec<Vec<u8>> {
    let mut archive = zip::ZipArchive::new(
        std::fs::File::open(debian::unpacked(&format!("usr/share/java/{jar}.jar"))).unwrap(),
    )
    .unwrap();
    let mut read = |position| {
        let (mut entry, mut bytes) = (archive.by_index(position).ok()?, Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        Some(
            (entry.name_raw().ends_with(b".class")
                && entry.name_raw().contains(&b'/')
                && !entry.name_raw().starts_with(b"META-INF"))
            .then_some(bytes),
        )
    };
    (0..).map_while(&mut read).flatten().collect()
}

fn every_method_of_large_libraries_verifies_with_hooks() {
    let java = Java::with_target(17, "Linker");
    let jars = [
        "h2",
        "tomcat10-catalina",
        "tomcat10-coyote",
        "tomcat10-util",
        "tomcat10-juli",
        "tomcat10-api",
        "tomcat10-servlet-api",
    ];
    let mut names = String::new();
    for (name, bytes) in jars.into_iter().flat_map(class_files).map(|bytes| with_all_hooks(&bytes).unwrap()) {
        std::fs::create_dir_all(java.scratch.path(&name).parent().unwrap()).unwrap();
        java.scratch.write(&format!("{name}.class"), bytes);
        names += &(name.replace('/', ".") + "\n");
    }
    java.scratch.write("Hooks.class", hook_class_file("Hooks").unwrap());
    let output =
        text(&java.command("Linker").arg(java.scratch.write("names", names)).output().unwrap().stdout);
    assert!(output.trim().parse::<u32>().is_ok_and(|linked| linked > 2000), "{output}");
}

/// The JVM shows the agent a file before it has checked it, and a panic there would end the JVM.
fn damaged_class_files_never_crash_the_agent() {
    let (files, mut random) = (class_files("tomcat10-util"), fastrand::Rng::with_seed(5));
    let damage = |_| {
        let mut bytes = files[random.usize(..files.len())].clone();
        for _ in 0..random.u8(1..6) {
            let position = random.usize(..bytes.len());
            bytes[position] = [0, 255, 170, 171, random.u8(..)][random.usize(..5)];
        }
        with_all_hooks(&bytes)
    };
    let survivors = (0..20_000).filter_map(damage).count();
    assert!((5000..19_000).contains(&survivors), "{survivors}");
}

fn a_class_file_of_java_1_is_hooked() {
    let java = Java::with_main(
        8,
        r#"static int sign(int number) { return number < 0 ? -1 : 1; }
        public static void main(String[] words) { System.out.println(sign(-4)); System.out.println(sign(4)); }"#,
    );
    let mut bytes = std::fs::read(java.scratch.path("Main.class")).unwrap();
    bytes[4..8].copy_from_slice(&[0, 3, 0, 45]);
    java.scratch.write("Main.class", bytes);
    verify_main(
        &Java { version: 25, ..java },
        "events { sign(n, r) = { Main.sign(n) uponReturning(r) } } rules { sign -> log(r); }",
        "Main",
    );
}

fn a_method_near_the_size_limit_is_hooked_or_named() {
    // Each statement takes three bytes.
    let method = |name: &str, bytes: usize| {
        format!("static int {name}(int n) {{ {} return n; }}", "n++;".repeat(bytes / 3))
    };
    let main = "public static void main(String[] words) { large(0); largest(0); }";
    let java = Java::with_main(17, &[&method("large", 65_400), &method("largest", 65_532), main].concat());
    let report = run_main(
        &java,
        "events { large(r) = { Main.large(_) uponReturning(r) } largest() = { Main.largest(_) } } rules { large -> log(r); }",
    );
    assert_eq!((report.status, report.messages("log")), (Some(3), vec!["21800"]));
    assert!(report.messages("warning")[0].contains("`Main.largest(int)` is too near the JVM's limits"));
}

fn a_named_module_is_hooked() {
    let java = Java::new(21);
    let main = "package shop; public class Main { private Main() {} private static void sell(int count) { System.out.println(count); }
        public static void main(String[] words) { sell(3); } }";
    let sources =
        [java.scratch.write("module-info.java", "module shop {}"), java.scratch.write("Main.java", main)];
    let java = java.compile(&[&sources[0], &sources[1]]);
    let arguments = [
        &java.arguments("-p")[..],
        &[java.scratch.path("").display().to_string(), "-m".into(), "shop/shop.Main".into()],
    ]
    .concat();
    let spec = java.spec("events { sell(count) = { shop.Main.sell(count) } } rules { sell -> log(count); }");
    verify(&java.scratch, (&spec, &arguments), &Expected::default(), (pltrace(), "auto"));
}

fn a_running_frame_has_no_return_but_its_calls_are_seen() {
    let java = Java::with_main(
        17,
        r#"static void step(int n) {} static void serve(int n) throws Exception { System.out.println("ready"); System.in.read(); step(n); }
        public static void main(String[] words) throws Exception { serve(1); serve(2); serve(3); }"#,
    );
    let mut target = java.start("Main");
    let spec = java.spec("events { step(n) = { Main.step(n) } served(n) = { Main.serve(n) uponReturning } } rules { step -> log(n); served -> log(-n); }");
    let mut monitor = Process::attach(target.pid(), &spec, &[]);
    (0..2).for_each(|_| _ = target.ask(""));
    assert_eq!(monitor.interrupt().messages("log"), ["1", "2", "-2"]);
    // The third call still has its hook.
    let mut monitor = Process::attach(target.pid(), &spec, &[]);
    assert_eq!((target.finish().0, monitor.report().messages("log")), (Some(0), vec!["3"]));
}

fn objects_with_one_identity_hash_stay_apart() {
    let java = Java::with_main(
        17,
        r#"static void use(Object thing) {} public static void main(String[] words) {
        Object[] things = {new Object(), new Object(), new Object()};
        for (int round = 0; round < 9; round++) { use(things[round % 3]); System.gc(); System.out.println(things[0].hashCode() * round / 3 / things[1].hashCode() + 1); } }"#,
    );
    let spec = "events { use(thing) = { Main.use(thing) } } foreach (thing) { state { int uses; } rules { use -> uses++, log(uses); } }";
    verify_main(&java, spec, "-XX:+UnlockExperimentalVMOptions -XX:hashCode=2 Main");
}

fn virtual_threads_have_ids_of_their_own() {
    for version in [21, 25] {
        let java = Java::with_main(
            version,
            r#"static void step(int task) { Thread.yield(); } public static void main(String[] words) {
            try (var pool = java.util.concurrent.Executors.newVirtualThreadPerTaskExecutor()) {
                java.util.stream.IntStream.range(0, 500).forEach(task -> pool.execute(() -> { step(task); step(task); step(task); })); } }"#,
        );
        let report = run_main(
            &java,
            r#"events { step(thread, task) = { Main.step(task) } where { thread := $tid; } } state { int threads; }
            upon (step(thread, _)) { state { int own := -1; }
                rules { step(thread, task) \ own < 0 -> own := task, threads++; step(thread, task) \ task != own -> violation("merged"); } }
            rules { $end -> log(threads); }"#,
        );
        assert_eq!(
            (report.status, report.messages("log"), &report.summary()["events"]),
            (Some(0), vec!["500"], &1500.into())
        );
    }
}

fn a_lambda_that_is_a_key_makes_the_run_inconclusive() {
    let java = Java::with_main(
        17,
        "interface Job { void go(); } public static void main(String[] words) { Job job = () -> {}; job.go(); }",
    );
    let report =
        run_main(&java, "events { go(job) = { Job job.go() } } foreach (job) { rules { go -> log(job); } }");
    assert!(report.status == Some(3) && report.messages("warning")[0].contains("it is a lambda"));
}

fn every_runnable_can_be_watched_among_virtual_threads() {
    let java = Java::with_main(
        21,
        r#"public static void main(String[] words) throws Exception {
        Runnable task = () -> Thread.yield(), reference = task::run;
        for (int round = 0; round < 50; round++) Thread.startVirtualThread(reference).join(); }"#,
    );
    let report = run_main(&java, "events { run() = { java.lang.Runnable.run() } }");
    assert!(report.status == Some(0) && report.summary()["events"].as_u64() >= Some(50), "{report:?}");
}
