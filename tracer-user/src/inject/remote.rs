//! Has a stopped thread make system calls.
//!
//! The thread's registers are first put on its stack, and a stub after the call takes them back from there. pltrace stops
//! the thread before that, but if it has died, the thread finds its own way home.

use anyhow::{Context, Result, bail, ensure};
use libc::user_regs_struct;
use nix::errno::Errno;
use object::read::elf::{ElfFile64, FileHeader};
use object::{Object, ObjectSymbol};
use pltrace_agent::hooks::layout::RED_ZONE;
use procfs::process::{MMapPath, MemoryMap};

use super::tracee::restarted;
use super::{Memory, Sandbox, Stop, Stopped};

/// `syscall`; `pop` of `r9`, `r8`, `r10`, `rdx`, `rsi`, `rdi`, `rax`, `rcx` and `r11`; `ret 128`.
const STUB: [u8; 18] = [
    0x0F,
    0x05,
    0x41,
    0x59,
    0x41,
    0x58,
    0x41,
    0x5A,
    0x5A,
    0x5E,
    0x5F,
    0x58,
    0x59,
    0x41,
    0x5B,
    0xC2,
    RED_ZONE as u8,
    0,
];
const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420F;
const MAX_SIGNALS: usize = 10_000;

/// The kernel's own library, which every process has, whatever it is linked to.
#[derive(Clone, Copy)]
pub struct Vdso {
    pub clock: u64,
    start: u64,
    /// Unused room at the end of its last page.
    stub: u64,
}

impl Vdso {
    pub fn find(maps: &[MemoryMap], memory: &Memory) -> Result<Self> {
        let (start, end) =
            maps.iter().find(|map| map.pathname == MMapPath::Vdso).context("it has no vDSO")?.address;
        let bytes = memory.read_all::<u64>(start, (end - start) as usize / 8)?;
        let bytes = bytemuck::cast_slice::<_, u8>(&bytes);
        let elf = ElfFile64::<object::LittleEndian>::parse(bytes).context("it is not a 64-bit program")?;
        let clock = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok("__vdso_clock_gettime"));
        let (header, endian) = (elf.elf_header(), elf.endian());
        let used = header.e_shoff(endian)
            + u64::from(header.e_shnum(endian)) * u64::from(header.e_shentsize(endian));
        let stub = end - STUB.len() as u64;
        ensure!(start + used <= stub, "this kernel's vDSO has no room to spare");
        Ok(Self { clock: start + clock.context("its vDSO has no clock")?.address(), start, stub })
    }

    pub fn is_running(&self, place: u64) -> bool {
        (self.start..self.stub).contains(&place)
    }
}

pub struct Remote<'a> {
    stopped: &'a mut Stopped,
    memory: &'a Memory,
    pub sandbox: Sandbox,
    stub: u64,
}

impl<'a> Remote<'a> {
    pub fn new(stopped: &'a mut Stopped, memory: &'a Memory, vdso: Vdso) -> Result<Self> {
        let sandbox = Sandbox::of(stopped)?;
        // A thread that a dead pltrace left in the stub is on its way out.
        ensure!(
            stopped
                .threads
                .iter()
                .all(|(_, registers)| registers.rip.wrapping_sub(vdso.stub) >= STUB.len() as u64),
            "it is still recovering from another pltrace; try again"
        );
        let remote = Self { stopped, memory, sandbox, stub: vdso.stub };
        memory.write_all(vdso.stub, &STUB).map(|()| remote)
    }

    /// `text` is put where the first argument points, unless it is empty.
    pub fn call(&mut self, (name, number): (&str, i64), arguments: [u64; 6], text: &[u8]) -> Result<u64> {
        for _ in 0..MAX_SIGNALS {
            self.leave_restartable_sequence()?;
            let (thread, before) = self.stopped.threads[0];
            let user_regs_struct { r9, r8, r10, rdx, rsi, rdi, rax, rcx, r11, rip, .. } = restarted(&before);
            let frame = [r9, r8, r10, rdx, rsi, rdi, rax, rcx, r11, rip];
            let rsp = before.rsp - RED_ZONE - size_of_val(&frame) as u64;
            let (start, [rdi, rsi, rdx, r10, r8, r9]) = (rsp - text.len() as u64, arguments);
            let rdi = if text.is_empty() { rdi } else { start };
            ensure!(
                self.sandbox.allows(number, [rdi, rsi, rdx, r10, r8, r9]),
                "its seccomp filter forbids `{name}`"
            );
            self.memory.write_all(start, &[text, bytemuck::cast_slice(&frame)].concat())?;
            let (rax, orig_rax, rip) = (number as u64, u64::MAX, self.stub);
            thread.set_registers(user_regs_struct {
                rax,
                orig_rax,
                rip,
                rsp,
                rdi,
                rsi,
                rdx,
                r10,
                r8,
                r9,
                ..before
            })?;
            let mut stop = thread.run_to_call(0)?;
            while let Stop::Interrupted { .. } = stop {
                stop = thread.run_to_call(0)?;
            }
            let result = (stop == Stop::AtCall && thread.run_to_call(0)? == Stop::AtCall)
                .then(|| thread.registers())
                .transpose()?;
            thread.set_registers(before)?;
            match result.map(|registers| registers.rax as i64) {
                Some(error @ -4095..0) => {
                    bail!("its `{name}` failed: {}", Errno::from_raw(-error as i32).desc())
                }
                Some(result) => return Ok(result as u64),
                // A signal came first. It is taken where the thread really was, and the call is made from its handler.
                None => self.stopped.threads[0].1 = thread.halt()?.context("it has exited")?,
            }
        }
        bail!("it gets signals all the time")
    }

    /// The kernel would abort such a sequence when the thread went on, but not once it has been elsewhere.
    fn leave_restartable_sequence(&mut self) -> Result<()> {
        let ((thread, registers), mut configuration) = (&mut self.stopped.threads[0], [0u64; 3]);
        // SAFETY: the kernel writes no more than it is told that there is room for.
        unsafe {
            libc::ptrace(
                PTRACE_GET_RSEQ_CONFIGURATION,
                thread.0,
                size_of_val(&configuration),
                &raw mut configuration,
            )
        };
        let current = Some(configuration[0])
            .filter(|&area| area != 0)
            .and_then(|area| self.memory.read::<u64>(area + 8).ok());
        match current
            .filter(|&sequence| sequence != 0)
            .and_then(|sequence| self.memory.read::<[u64; 4]>(sequence).ok())
        {
            Some([_, start, length, abort]) if registers.rip.wrapping_sub(start) < length => {
                registers.rip = abort;
                thread.set_registers(*registers)
            }
            _ => Ok(()),
        }
    }

    pub fn map(&mut self, (start, bytes): (u64, u64), rights: i32, flags: i32, file: i32) -> Result<u64> {
        self.call(("mmap", libc::SYS_mmap), [start, bytes, rights as u64, flags as u64, file as u64, 0], &[])
    }

    pub fn unmap(&mut self, (start, bytes): (u64, u64)) -> Result<()> {
        self.call(("munmap", libc::SYS_munmap), [start, bytes, 0, 0, 0, 0], &[]).map(drop)
    }
}

impl Drop for Remote<'_> {
    fn drop(&mut self) {
        // After a failure, the thread may have to go through it.
        let (thread, before) = self.stopped.threads[0];
        if thread.registers().is_ok_and(|registers| registers.rip == before.rip) {
            _ = self.memory.write_all(self.stub, &[0; STUB.len()]);
        }
    }
}
