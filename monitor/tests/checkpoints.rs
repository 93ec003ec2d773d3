//! Checkpoints that have been stored, and those that cannot be used.

use pltrace_monitor::{CheckpointError, Ending, Monitor, Spec, Time, Violation};

/// It has each kind of scope and of value. Changing it would orphan the stored checkpoints.
const SPEC: &str = r#"
    events { open(user, file); touch(user); close(file); }
    state { int[] opened; }
    rules { open(user, _) -> opened[user]++; }
    upon (open(_, file)) {
      state { string owner; clock held; }
      rules { open(user, file) -> owner := user, reset(held); close(file) -> Done; held@5s -> violation("{owner} holds {file}"); }
    }
    foreach (user, file) {
      state { boolean has; }
      rules { open(user, file) -> has := true; close(file) -> has := false; touch(user) \ has -> violation("{opened[user]}"); }
    }"#;

fn started() -> Monitor<Vec<Violation>> {
    let mut monitor = Monitor::new(&Spec::parse(SPEC).unwrap(), Vec::new());
    for (user, file) in [("ann", 1), ("ann", 2), ("bob", 3)] {
        monitor.send("open", &[user.into(), file.into()]).unwrap();
    }
    monitor.send("close", &[1.into()]).unwrap();
    monitor
}

#[test]
fn each_version_opens_whole() {
    for bytes in [&std::fs::read("tests/checkpoints/1.bin").unwrap(), &started().checkpoint()] {
        let mut monitor = Monitor::new(&Spec::parse(SPEC).unwrap(), Vec::new());
        monitor.restore(bytes).unwrap();
        monitor.send("touch", &["ann".into()]).unwrap();
        monitor.advance_to(Time::from_seconds(6).unwrap()).unwrap();
        assert_eq!(monitor.finish(Ending::Detached).events, 5);
        let found =
            monitor.observer().iter().map(|violation| (&*violation.message, violation.history[0].index));
        assert_eq!(Vec::from_iter(found), [("2", 2), ("ann holds 2", 2), ("bob holds 3", 3)]);
    }
}

#[test]
fn one_that_does_not_fit_is_refused() {
    let bytes = started().checkpoint();
    let restore =
        |spec: &str, bytes: &[u8]| Monitor::new(&Spec::parse(spec).unwrap(), Vec::new()).restore(bytes);
    assert_eq!(restore(&format!("// Only a comment is new.\r\n{SPEC}"), &bytes), Ok(()));
    assert_eq!(restore(&SPEC.replace("5s", "6s"), &bytes), Err(CheckpointError::Foreign));
    for position in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[position] ^= 4;
        assert_eq!(
            [restore(SPEC, &changed), restore(SPEC, &bytes[..position])],
            [Err(CheckpointError::Damaged); 2]
        );
    }
}
