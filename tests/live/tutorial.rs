//! Runs the tutorial's commands, and looks for the output that it shows.

use std::process::Command;

use libtest_mimic::Trial;

use crate::harness::{Scratch, pltrace, project, text};
use crate::{Needs, trials};

pub fn trials() -> Vec<Trial> {
    trials![Needs::Root; each_step_shows_what_the_tutorial_says]
}

fn each_step_shows_what_the_tutorial_says() {
    let (scratch, page) = (Scratch::new(), std::fs::read_to_string(project("docs/tutorial.md")).unwrap());
    scratch.write("bank.c", std::fs::read(project("examples/tutorial/bank.c")).unwrap());
    let blocks = |step: &str, language: &str| {
        String::from_iter(
            step.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)),
        )
    };
    let steps = Vec::from_iter(page.split("\n## ").skip(1));
    let commands = String::from_iter(steps.iter().map(|step| blocks(step, "sh") + "echo @@\n"));
    let folder = std::path::Path::new(pltrace().get_program()).parent().unwrap().display().to_string();
    let script = format!(
        "PATH='{folder}':$PATH; sudo() {{ timeout 60 \"$@\"; }}; trap 'kill $BANK 2>/dev/null' EXIT; exec 2>&1\n{commands}"
    );
    let output = Command::new("bash")
        .args(["-c", &script])
        .env_remove("SUDO_UID")
        .current_dir(scratch.path(""))
        .output();
    let output = text(&output.unwrap().stdout);
    assert!(
        output.matches("@@").count() == steps.len()
            && !output.contains("error")
            && !output.contains("warning"),
        "{output}"
    );
    for (step, output) in steps.iter().zip(output.split("@@")) {
        blocks(step, "text")
            .lines()
            .for_each(|line| assert!(output.contains(line), "`{line}` is not in: {output}"));
    }
}
