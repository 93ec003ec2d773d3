//! Works out what a process's seccomp filters would do with a system call, since they may kill it for one.

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable};
use libc::{
    BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_DIV, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD,
    BPF_LDX, BPF_LSH, BPF_MEM, BPF_MISC, BPF_MUL, BPF_NEG, BPF_OR, BPF_RET, BPF_RSH, BPF_ST, BPF_STX,
    BPF_SUB, BPF_X, BPF_XOR,
};
use procfs::process::Process;

use super::{Memory, Stopped, Tracee};

const PTRACE_SECCOMP_GET_FILTER: libc::c_uint = 0x420C;
const AUDIT_ARCH_X86_64: u64 = 0xC000_003E;
const MAX_INSTRUCTIONS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    constant: u32,
}

/// The filters of all of a process's threads.
#[derive(Default)]
pub struct Sandbox {
    filters: Vec<Vec<Instruction>>,
}

impl Sandbox {
    pub(super) fn of(stopped: &Stopped) -> Result<Self> {
        let mut sandbox = Self::default();
        for &(thread, _) in &stopped.threads {
            let process = Process::new(thread.0 as i32)?;
            let mode = process.status()?.seccomp.unwrap_or_default();
            let filters = Vec::from_iter((0..).map_while(|number| filter(thread, number)));
            match mode {
                0 => {}
                libc::SECCOMP_MODE_STRICT => {
                    bail!("it is in seccomp's strict mode, which forbids all that the agent needs")
                }
                _ if filters.is_empty() && !shares_container(&process) => {
                    bail!(
                        "it has a seccomp filter, and reading that needs CAP_SYS_ADMIN; run pltrace with sudo"
                    )
                }
                _ => sandbox.filters.extend(filters),
            }
            sandbox.filters.dedup();
        }
        Ok(sandbox)
    }

    /// The filter that a `sock_fprog` describes.
    pub fn described_at(memory: &Memory, address: u64) -> Result<Self> {
        let [length, start] = memory.read::<[u64; 2]>(address)?;
        Ok(Self { filters: vec![memory.read_all(start, usize::from(length as u16).min(MAX_INSTRUCTIONS))?] })
    }

    /// Whether the call would be made.
    pub fn allows(&self, number: i64, [a, b, c, d, e, f]: [u64; 6]) -> bool {
        let data = bytemuck::cast([number as u64 | AUDIT_ARCH_X86_64 << 32, 0, a, b, c, d, e, f]);
        let is_allowing = |verdict| {
            matches!(verdict & libc::SECCOMP_RET_ACTION_FULL, libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG)
        };
        self.filters.iter().all(|filter| run(filter, &data).is_some_and(is_allowing))
    }
}

fn filter(thread: Tracee, number: usize) -> Option<Vec<Instruction>> {
    let mut filter = Vec::<Instruction>::with_capacity(MAX_INSTRUCTIONS);
    // SAFETY: no filter is longer than that, and the kernel returns how much it has written.
    unsafe {
        let length = libc::ptrace(PTRACE_SECCOMP_GET_FILTER, thread.0, number, filter.as_mut_ptr());
        filter.set_len(length.try_into().ok()?);
    }
    Some(filter)
}

/// A container's filter is on all of its processes, and pltrace itself makes the calls that the agent does.
fn shares_container(process: &Process) -> bool {
    let setting = |process: &Process| {
        let status = std::io::read_to_string(process.open_relative("status").ok()?).ok()?;
        let filters = status.lines().find(|line| line.starts_with("Seccomp_filters:"))?.to_owned();
        Some((filters, process.cgroups().ok()?.0.into_iter().map(|group| group.pathname).collect::<Vec<_>>()))
    };
    Process::myself().is_ok_and(|own| setting(&own).is_some_and(|own| Some(own) == setting(process)))
}

/// Classic BPF, as `seccomp_check_filter` in the kernel admits it.
fn run(filter: &[Instruction], data: &[u32; 16]) -> Option<u32> {
    const FROM_ACCUMULATOR: u32 = 0x10;
    const TO_ACCUMULATOR: u32 = 0x80;
    let (mut accumulator, mut index, mut memory, mut rest) = (0u32, 0u32, [0; 16], filter.iter());
    loop {
        let &Instruction { code, if_true, if_false, constant } = rest.next()?;
        let code = u32::from(code);
        let operand = if code & BPF_X == 0 { constant } else { index };
        match code & 7 {
            class @ (BPF_LD | BPF_LDX) => {
                *(if class == BPF_LD { &mut accumulator } else { &mut index }) = match code & 0xE0 {
                    BPF_IMM => constant,
                    BPF_ABS => *data.get(constant as usize / 4)?,
                    BPF_MEM => *memory.get(constant as usize)?,
                    _ => size_of_val(data) as u32,
                }
            }
            BPF_ST => *memory.get_mut(constant as usize)? = accumulator,
            BPF_STX => *memory.get_mut(constant as usize)? = index,
            BPF_ALU => {
                accumulator = match code & 0xF0 {
                    BPF_ADD => accumulator.wrapping_add(operand),
                    BPF_SUB => accumulator.wrapping_sub(operand),
                    BPF_MUL => accumulator.wrapping_mul(operand),
                    BPF_DIV => accumulator.checked_div(operand)?,
                    BPF_OR => accumulator | operand,
                    BPF_AND => accumulator & operand,
                    BPF_XOR => accumulator ^ operand,
                    BPF_LSH => accumulator.wrapping_shl(operand),
                    BPF_RSH => accumulator.wrapping_shr(operand),
                    BPF_NEG => accumulator.wrapping_neg(),
                    _ => return None,
                }
            }
            BPF_JMP => {
                let branch = |holds: bool| usize::from(if holds { if_true } else { if_false });
                let skipped = match code & 0xF0 {
                    BPF_JA => constant as usize,
                    BPF_JEQ => branch(accumulator == operand),
                    BPF_JGT => branch(accumulator > operand),
                    BPF_JGE => branch(accumulator >= operand),
                    _ => branch(accumulator & operand != 0),
                };
                rest = rest.as_slice().get(skipped..)?.iter();
            }
            BPF_RET => return Some(if code & FROM_ACCUMULATOR == 0 { constant } else { accumulator }),
            BPF_MISC if code & TO_ACCUMULATOR != 0 => accumulator = index,
            _ => index = accumulator,
        }
    }
}
