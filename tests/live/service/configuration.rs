//! Configurations with mistakes, and as people save them.

use std::process::Output;

use libtest_mimic::Trial;

use crate::attaching::WORK;
use crate::harness::{Scratch, assert_refused, pltrace, project, text};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![Needs::Nothing; mistakes_are_named, any_way_of_saving_will_do];
    trials.extend(trials![Needs::Root; what_another_user_can_write_is_refused]);
    trials
}

const GOOD: &str = "specs:\n  work:\n    file: spec.plv\n    target: { exe: /bin/true }\n";

fn check(scratch: &Scratch, config: &str) -> Output {
    let config = scratch.write("pltrace.yaml", config);
    pltrace().args(["serve", "--check", "--config"]).arg(config).output().unwrap()
}

fn with_spec(spec: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("spec.plv", spec);
    scratch
}

fn mistakes_are_named() {
    let nats = "nats: { servers: localhost }\n";
    let cases: [(&str, String, &[&str]); 16] = [
        ("", GOOD.replace("target", "targte"), &["pltrace.yaml:4:5", "unknown field `targte`"]),
        ("", GOOD.replace("exe", "program"), &["pltrace.yaml:4:15", "`program`", "`main_class`"]),
        ("", format!("{GOOD}    time_limit: soon\n"), &["pltrace.yaml:5:17", "such as 500ms"]),
        ("", GOOD.replace("    file", "\tfile"), &["pltrace.yaml:3", "not tabs"]),
        ("", format!("{GOOD}{}", &GOOD[7..]), &["duplicate entry"]),
        ("", GOOD.replace("exe: /bin/true", "user: root"), &["give `exe`, `unit`"]),
        ("", GOOD.replace("spec.plv", "none.plv"), &["specs.work", "cannot read"]),
        (
            "",
            GOOD.replace("target: { exe: /bin/true }", "components: { front: { unit: a } }"),
            &["component `front`"],
        ),
        ("", GOOD.replace("exe: /bin/true", "main_class: Shop"), &["for Java patterns alone"]),
        ("", format!("{GOOD}output: spec.plv"), &["would be overwritten"]),
        ("rules { work -> deny(0); }", format!("{GOOD}    engine: kernel"), &["needs the agent"]),
        ("", format!("{GOOD}    shares: 2\n"), &["through `nats`"]),
        ("", format!("{GOOD}nats: {{ servers: localhost, host: a b }}"), &["cannot name a host"]),
        (r#"rules { work -> exec("true"); }"#, GOOD.into(), &["any local user"]),
        ("rules { work -> log($tid); }", format!("{nats}{GOOD}"), &["`$tid`", "local: true"]),
        ("", format!("{nats}{GOOD}    own_shares: [1]\n"), &["from 0 to 0"]),
    ];
    for (rules, config, said) in cases {
        assert_refused(&check(&with_spec(&format!("{WORK} {rules}")), &config), said);
    }
}

fn any_way_of_saving_will_do() {
    let (scratch, shipped) =
        (with_spec(WORK), std::fs::read_to_string(project("packaging/pltrace.yaml")).unwrap());
    let examples =
        shipped.replace("\n#  ", "\n  ").replace("\n#\n", "\n").replace("user: mail", "user: root");
    let examples = examples.split("# To have").next().unwrap().replace("/usr/share/pltrace/specs/", "");
    scratch.shell(&format!("install --mode=644 '{}'/*.plv .", project("specs").display()));
    let cases = [
        (format!("\u{feff}---\n{GOOD}\n\n").replace('\n', " \r\n"), "1 spec"),
        (String::new(), "0 specs"),
        (shipped, "0 specs"),
        (examples, "2 specs"),
    ];
    for (config, count) in cases {
        let output = check(&scratch, &config);
        assert!(
            output.status.success() && text(&output.stderr).contains(&format!("is valid, with {count}")),
            "{output:?}"
        );
    }
}

fn what_another_user_can_write_is_refused() {
    let changes = [
        ("chmod o+w spec.plv", "spec.plv can be written by other users"),
        ("chmod g+w inner/part.plv", "part.plv can be written by other users"),
        ("chown nobody inner", "inner belongs to another user"),
        ("chmod 777 .", "can be written by other users"),
        ("mkdir -m 777 open; mv inner open; ln -s open/inner inner", "open can be written by other users"),
        ("chown nobody pltrace.yaml", "pltrace.yaml belongs to another user"),
    ];
    for (change, said) in changes {
        let scratch = with_spec(r#"import "inner/part.plv";"#);
        scratch.shell(&format!("mkdir inner; echo '{WORK}' > inner/part.plv"));
        assert!(check(&scratch, GOOD).status.success());
        scratch.shell(change);
        assert_refused(&check(&scratch, GOOD), &["refusing", said]);
    }
}
