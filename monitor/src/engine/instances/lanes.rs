//! Puts events on their lanes, and takes over where a lane cannot go on.

use super::{Scopes, unreadable_argument};
use crate::compile::{CompiledRule, Lane, Program, Route, TableLane};
use crate::engine::guess::{Guesser, guess_rows};
use crate::engine::host::Occurrence;
use crate::engine::lane::{Interruption, Stretch, Tally, run_stretch, step_from, take_transitions};
use crate::engine::rows::{Key, NO_ROW, Row};
use crate::engine::run::{Context, Run};
use crate::engine::slices::Parent;
use crate::engine::table::Table;
use crate::trace::Batch;

/// Finding every event's table again for each batch pays only while there are few kinds of event.
const MAX_GUESSED_KINDS: usize = 512;

impl Scopes {
    pub fn guess_rows(&self, batch: &Batch, program: &Program, guesses: &mut [Row]) {
        let lanes = program.lanes.iter().take(MAX_GUESSED_KINDS).map(Option::as_ref);
        let guessers: Vec<_> = lanes.map(|lane| Some(Guesser::new(lane?, self.table(lane?)?))).collect();
        guess_rows(batch, &guessers, guesses);
    }

    /// See [`run_stretch`]. The next event chooses the table.
    #[inline(always)]
    pub fn run_stretch(
        &mut self,
        stretch: &mut Stretch,
        program: &Program,
        run: &mut Run,
    ) -> Option<Interruption> {
        let (first, Run { index, counts, evaluator, timers, .. }) = (stretch.next, run);
        let kind = stretch.batch.entries()[first].kind as usize;
        let lane = stretch.lanes.get(kind)?.as_ref()?;
        if stretch.guesses.get(first) == Some(&NO_ROW) {
            return None;
        }
        let (table, mut tally) =
            (self.table_mut(lane)?, Tally { index, counts, evaluator, quiet_until: timers.quiet_until()? });
        if let Some(TableLane { table: number, .. }) = program.table_lanes[kind] {
            take_transitions(table, number, &program.table_lanes, stretch, &mut tally);
        }
        if stretch.next > first { None } else { run_stretch(table, lane.table, stretch, tally) }
    }

    /// Finishes an event that has one lane.
    #[inline(always)]
    pub fn finish_event(
        &mut self,
        interruption: Interruption,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let (program, id) = (context.program, occurrence.id.index());
        match (&program.routes[id][0], &program.lanes[id]) {
            (route, Some(lane)) if lane.facet.is_none() => {
                self.finish_directly(route, lane, interruption, occurrence, context)
            }
            (route, Some(lane)) => {
                self.finish_slices(&route.rules[0], lane, interruption, occurrence, context);
                self.publish(route.scope, context);
            }
            (_, None) => unreachable!("only a lane can be interrupted"),
        }
    }

    fn table(&self, lane: &Lane) -> Option<&Table> {
        match lane.facet {
            Some(facet) => self.slices[lane.scope].as_ref()?.table(facet),
            None => Some(&self.tables[lane.scope]),
        }
    }

    #[inline(always)]
    fn table_mut(&mut self, lane: &Lane) -> Option<&mut Table> {
        match lane.facet {
            Some(facet) => self.slices[lane.scope].as_mut()?.table_mut(facet),
            None => Some(&mut self.tables[lane.scope]),
        }
    }

    #[inline(never)]
    fn step_from(
        &mut self,
        lane: &Lane,
        row: Row,
        occurrence: &Occurrence,
        run: &mut Run,
    ) -> Option<Interruption> {
        let event = (occurrence.arguments, run.index, &occurrence.stamp);
        step_from(self.table_mut(lane)?, lane, row, event, &mut run.evaluator)
    }

    #[inline(always)]
    pub(super) fn deliver_directly(
        &mut self,
        route: &Route,
        lane: &Lane,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let row = self.tables[route.scope].first(lane, occurrence.arguments);
        if let Some(row) = row.or_else(|| self.start_directly(route, lane, occurrence, context))
            && let Some(interruption) = self.step_from(lane, row, occurrence, context.run)
        {
            self.finish_directly(route, lane, interruption, occurrence, context);
        }
    }

    #[inline(never)]
    fn start_directly(
        &mut self,
        route: &Route,
        lane: &Lane,
        occurrence: &Occurrence,
        context: &mut Context,
    ) -> Option<Row> {
        if unreadable_argument(route.first_trigger(), occurrence.arguments).is_some() {
            self.deliver_generally(route, occurrence, context);
            return None;
        }
        let (key, named) =
            (Key::in_arguments(&lane.keys, occurrence.arguments), route.starts.first()?.parents.keys.named);
        let parent = self.tables[context.program.scopes[route.scope].parent?].find(key.on(named))?;
        Some(self.create(route.scope, parent, key, context))
    }

    #[inline(never)]
    fn finish_directly(
        &mut self,
        route: &Route,
        lane: &Lane,
        Interruption { row, mut progress }: Interruption,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let (instance, mut rules) = ((route.scope, row), &route.rules[..]);
        let operations = |rule: &CompiledRule| rule.code.ops.len() as u32;
        while let Some(next) = progress.next.checked_sub(operations(&rules[0]) + 1) {
            (progress.next, rules) = (next, &rules[1..]);
        }
        if !progress.trail.done || progress.next < operations(&rules[0]) {
            let entry = context.run.entry(occurrence, lane.shape);
            self.tables[route.scope].history.record(row, entry, &lane.stored, occurrence.arguments);
        }
        if progress.next < operations(&rules[0]) {
            progress.trail = self.finish_rule(instance, &rules[0], progress, occurrence, context);
        }
        self.conclude(instance, progress.trail, context);
        if rules.len() > 1 && !progress.trail.done {
            self.run_rules(instance, &rules[1..], |_, _| true, occurrence, context);
        }
    }

    pub(super) fn deliver_to_known_slices(
        &mut self,
        route: &Route,
        lanes: &[Option<Lane>],
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        for (rule, lane) in route.rules.iter().zip(lanes) {
            let Some((lane, slice)) = lane
                .as_ref()
                .and_then(|lane| Some((lane, self.find_and_see(rule, lane, occurrence, context)?)))
            else {
                self.step_generally(route, rule, occurrence, context);
                continue;
            };
            if let Some(interruption) = self.step_from(lane, slice, occurrence, context.run) {
                self.finish_slices(rule, lane, interruption, occurrence, context);
            }
        }
        self.publish(route.scope, context);
    }

    fn publish(&mut self, scope: usize, context: &mut Context) {
        self.slices[scope].iter_mut().for_each(|slices| slices.publish(context));
    }

    /// The first slice that a rule reaches, if they all bind the event's keys. Those keys are then noted as seen.
    #[inline(always)]
    fn find_and_see(
        &mut self,
        rule: &CompiledRule,
        lane: &Lane,
        occurrence: &Occurrence,
        context: &mut Context,
    ) -> Option<Row> {
        let (slices, facet) = (self.slices[lane.scope].as_mut()?, lane.facet?);
        let table = slices.table(facet)?;
        let slice = table.first(lane, occurrence.arguments)?;
        if !table.index.has_facts(slice, lane.seen) {
            slices.see(&Parent::new(&self.tables, context.program, 0, 0), rule, occurrence, context);
            slices.table_mut(facet)?.index.learn(slice, lane.seen);
        }
        Some(slice)
    }

    fn step_generally(
        &mut self,
        route: &Route,
        rule: &CompiledRule,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        if let Some(fault) = unreadable_argument(&rule.trigger, occurrence.arguments) {
            context.fault(&rule.name, fault, rule.has_consequences, occurrence);
        } else if let (Some(slices), 1) = (&mut self.slices[route.scope], self.tables[0].rows.len()) {
            let parent = Parent::new(&self.tables, context.program, 0, 0);
            slices.see(&parent, rule, occurrence, context);
            slices.step(&parent, rule, route.targets[0].shape, occurrence, context);
        }
    }

    #[inline(never)]
    fn finish_slices(
        &mut self,
        rule: &CompiledRule,
        lane: &Lane,
        first: Interruption,
        occurrence: &Occurrence,
        context: &mut Context,
    ) {
        let mut interruption = Some(first);
        while let (Some(Interruption { row, progress }), Some(slices)) =
            (interruption, &mut self.slices[lane.scope])
        {
            let parent = Parent::new(&self.tables, context.program, 0, 0);
            slices.finish_step(&parent, (rule, lane.shape), (row, progress), occurrence, context);
            let Some((table, group)) = self.table_mut(lane).zip(lane.group) else { return };
            let Some(next) = table.index.groups[group].next(row) else { return };
            if context.run.results.trail().is_inert() {
                table.rest(group, row);
            }
            interruption = self.step_from(lane, next, occurrence, context.run);
        }
    }
}
