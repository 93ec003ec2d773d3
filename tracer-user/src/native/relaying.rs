//! Probes an agent's library, whose two USDT probes carry its messages: four words, and perhaps some bytes.

use anyhow::{Context, Result};
use pltrace_common::plan::{Code, END, Op};
use pltrace_common::record::FEW_VALUES;

use super::decode::{Layout, RELAYED_STRING};
use super::elf::{Image, Storage};
use super::planner::Planner;
use super::x86_64::abi::ARGUMENT_REGISTERS;
use crate::kernel::{Site, SiteKind};
use crate::relay::SharedRelay;
use crate::target::Root;

pub const CODES: u64 =
    1 << Code::Require as u8 | 1 << Code::SendString as u8 | 1 << Code::EmitFew as u8 | 1 << Code::Stop as u8;

/// Adds the libraries that are waiting. Returns whether there were any.
pub fn plan(relay: &SharedRelay, planner: &mut Planner, root: &Root) -> Result<bool> {
    let (libraries, storage) = (std::mem::take(&mut relay.borrow_mut().libraries), Storage::default());
    for (file, roles) in &libraries {
        let image = Image::open(file, root, false, &storage).context("the agent's library is damaged")?;
        planner.plan.files.push(file.file.clone());
        for (name, has_bytes) in [("event", false), ("long_event", true)] {
            let probe = image.usdt_probes().into_iter().find(|probe| probe.is("pltrace", name));
            let offset = probe
                .and_then(|probe| image.file_offset(probe.address))
                .context("the agent's library has no probes")?;
            let (first_op, ops) = (planner.plan.ops.len(), &mut planner.plan.ops);
            if roles & planner.everywhere != 0 {
                ops.push(Op { code: Code::Require, operand: *roles, ..Op::default() });
            }
            let [.., left, right] = ARGUMENT_REGISTERS;
            ops.extend(has_bytes.then(|| Op {
                code: Code::SendString,
                to: RELAYED_STRING,
                left,
                right,
                ..Op::default()
            }));
            let words = ARGUMENT_REGISTERS[..FEW_VALUES]
                .iter()
                .rfold(0, |words, &register| words << 8 | u64::from(register));
            // Position zero stops a plan, so the two above need no target.
            ops.push(Op {
                code: Code::EmitFew,
                operand: words << 16 | planner.layouts.len() as u64,
                target: END,
                ..Op::default()
            });
            planner.layouts.push(Layout::Relayed { has_bytes });
            let file = planner.plan.files.len() - 1;
            planner.plan.sites.push(Site {
                roles: *roles,
                file,
                offset,
                semaphore: None,
                kind: SiteKind::Plain,
                runs_muted: false,
                first_op: first_op as u32,
            });
        }
    }
    Ok(!libraries.is_empty())
}
