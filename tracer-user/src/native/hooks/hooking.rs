//! All of one file's hooks, ready for any process that maps it.

use std::ops::Range;

use object::{Object, ObjectSegment};
use pltrace_agent::hooks::layout::{Duty, Site};
use pltrace_common::plan::{Code, END, Op};
use pltrace_common::x86_64::RIP;

use crate::native::elf::{Address, Image};
use crate::native::x86_64::detour::{Detour, Post};

#[derive(Clone)]
pub struct Hook {
    pub duty: Duty,
    pub post: Post,
    /// The position of its first operation in the plan, and all of them.
    pub plan: (u32, Vec<Op>),
    pub semaphore: Option<u64>,
}

pub struct Hooking {
    pub name: String,
    pub hooks: Vec<Hook>,
    pub detour: Detour,
    /// The addresses that the file takes up.
    pub span: Range<u64>,
    /// Where the first hook is in the file.
    pub offset: u64,
}

impl Hooking {
    /// There must be at least one. Fails with a place that has no room for a hook.
    pub fn new(image: &Image, hooks: Vec<Hook>) -> Result<Self, u64> {
        let (first, segments) = (hooks[0].post.address, || image.elf.segments());
        let start = segments().map(|segment| segment.address()).min().ok_or(first)?;
        let end =
            segments().map(|segment| segment.address().saturating_add(segment.size())).max().ok_or(first)?;
        Ok(Self {
            name: image.name.clone(),
            detour: Detour::new(image, &Vec::from_iter(hooks.iter().map(|hook| hook.post.clone())))?,
            span: start..end,
            offset: image.file_offset(Address(first)).ok_or(first)?,
            hooks,
        })
    }

    /// The code, the agent's address, the sites and their operations. They are to lie at `start`.
    pub fn contents(&self, start: u64, bias: u64, home: u64, agent: u64) -> Vec<u8> {
        let mut contents = self.detour.code(start.wrapping_sub(bias));
        contents.extend(agent.to_le_bytes());
        let mut ops = start + (contents.len() + self.hooks.len() * size_of::<Site>()) as u64;
        for Hook { duty, post, plan: (first_op, own), .. } in &self.hooks {
            let diverts = |other: &Hook| other.post.is_return && other.post.address == post.address;
            let has_door = !post.is_return && self.detour.changes.doors.contains_key(&post.address);
            let (address, first_op) = (post.address.wrapping_add(bias), u64::from(*first_op));
            let (plain_roles, plain_sources) =
                as_plain(own).filter(|_| *duty == Duty::Plan).unwrap_or_default();
            contents.extend(bytemuck::bytes_of(&Site {
                plain_roles,
                plain_sources,
                duty: *duty,
                home,
                address,
                door: if has_door { address } else { 0 },
                ops: ops.wrapping_sub(first_op * size_of::<Op>() as u64),
                first_op,
                diversion: self
                    .hooks
                    .iter()
                    .position(diverts)
                    .map_or(0, |other| start + self.detour.hooks[other]),
            }));
            ops += size_of_val(&own[..]) as u64;
        }
        self.hooks.iter().for_each(|hook| contents.extend(bytemuck::cast_slice(&hook.plan.1)));
        contents
    }
}

/// See [`Site::plain_roles`].
fn as_plain(ops: &[Op]) -> Option<(u64, u64)> {
    let [
        guard @ Op { code: Code::Require, .. },
        send @ Op { code: Code::EmitFew, to: 0, target: END, .. },
        _,
    ] = ops
    else {
        return None;
    };
    send.operand.to_le_bytes()[2..].iter().all(|&slot| slot < RIP).then_some((guard.operand, send.operand))
}
