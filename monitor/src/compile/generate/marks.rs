//! Code that tracks which state an event has written, for a monitor that joined a running program.

use pltrace_evaluator::{Comparison, Map, Op, Operand, Path, Value, Variable};

use super::{Generator, Label};
use crate::model::{Place, Root, VariableId};

/// How many deleted keys of one map are remembered as written. Forgetting them only makes a verdict suspect.
const MAX_MARKED_KEYS: i64 = 1 << 20;

impl Generator<'_> {
    /// The variable's mark and whether it is a map, if the variable may have had a value before.
    fn mark(&self, root: Root) -> Option<(Variable, bool)> {
        let Root::State(VariableId { scope, index }) = root else { return None };
        let variable = &self.model.scopes[scope].variables[index];
        let slot = self.plans[scope].layout.mark(index).filter(|_| !variable.is_scratch)?;
        Some((self.slot(scope, slot), matches!(variable.initial, Value::Map(_))))
    }

    pub(super) fn is_balance(&self, root: Root) -> bool {
        let Root::State(VariableId { scope, index }) = root else { return false };
        let variable = &self.model.scopes[scope].variables[index];
        variable.counted_up && variable.counted_down
    }

    /// The entry in a map's mark for the entry at `keys` in the map.
    fn mark_entry(&mut self, mark: Variable, keys: &[Operand]) -> Path {
        let key = match *keys {
            [key] => key,
            _ => self.computed(|to| Op::Tuple { to, items: keys.into() }),
        };
        Path { root: mark, keys: Box::new([key]) }
    }

    pub(super) fn mark_written(&mut self, root: Root, keys: &[Operand]) {
        let Some((mark, is_map)) = self.mark(root) else { return };
        let from = self.constant(true);
        if !is_map {
            return self.push(Op::Copy { to: mark, from });
        }
        let (has_room, empty) = (self.label(), self.constant(Value::Map(Map::default())));
        self.jump_on_size(
            Path { root: mark, keys: Box::new([]) },
            Comparison::Less,
            MAX_MARKED_KEYS,
            has_room,
        );
        self.push(Op::Copy { to: mark, from: empty });
        self.place_label(has_room);
        let path = self.mark_entry(mark, keys);
        self.push(Op::Set { path, from });
    }

    fn jump_on_size(&mut self, path: Path, comparison: Comparison, size: i64, target: Label) {
        let (left, right) = (self.computed(|to| Op::Size { to, path }), self.constant(size));
        self.push(Op::JumpOnComparison { when: true, comparison, left, right, target: target.0 });
    }

    fn jump_if_present(&mut self, path: Path, target: Label) {
        let operand = self.computed(|to| Op::Has { to, path });
        self.push(Op::JumpOn { when: true, operand, target: target.0 });
    }

    /// The path of a place that is about to be read, after code that doubts it if nothing has written it.
    pub(super) fn read_path(&mut self, place: &Place) -> Path {
        let path = self.path(place);
        let Some((mark, is_map)) = self.mark(place.root).filter(|_| !self.trusts_state) else { return path };
        let known = self.label();
        if !is_map {
            self.push(Op::JumpOn { when: true, operand: mark, target: known.0 });
        } else if path.keys.is_empty() {
            self.jump_on_size(path.clone(), Comparison::Greater, 0, known);
            self.jump_on_size(Path { root: mark, keys: Box::new([]) }, Comparison::Greater, 0, known);
        } else {
            if !self.is_balance(place.root) {
                self.jump_if_present(path.clone(), known);
            }
            for length in 0..=path.keys.len() {
                let entry = self.mark_entry(mark, &path.keys[..length]);
                self.jump_if_present(entry, known);
            }
        }
        self.push(Op::Doubt);
        self.place_label(known);
        path
    }
}
