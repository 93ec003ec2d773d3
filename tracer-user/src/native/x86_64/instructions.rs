//! What the kernel can do with an instruction, and what an instruction does.

use std::ops::Range;

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction,
    InstructionInfoFactory, Mnemonic, OpAccess, Register,
};
use pltrace_common::plan;
use pltrace_common::x86_64::REGISTERS;

use crate::native::elf::Image;
use crate::native::fetch::Fetch;

/// By DWARF number.
pub const GENERAL: [Register; REGISTERS - 1] = {
    use Register::*;
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15]
};

pub fn number(register: Register) -> Option<usize> {
    GENERAL.iter().position(|&general| general == register.full_register())
}

pub fn decode(image: &Image, range: &Range<u64>) -> Option<Vec<Instruction>> {
    let instructions: Vec<_> =
        Decoder::with_ip(64, image.bytes(range)?, range.start, DecoderOptions::NONE).into_iter().collect();
    instructions.iter().all(|instruction| !instruction.is_invalid()).then_some(instructions)
}

pub fn at(image: &Image, address: u64) -> Option<Instruction> {
    let bytes = image.elf.data().get(image.file_offset(crate::native::elf::Address(address))? as usize..)?;
    Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
        .filter(|instruction| !instruction.is_invalid())
}

/// As in `push_setup_xol_ops` and `branch_setup_xol_ops` of the kernel's `arch/x86/kernel/uprobes.c`.
pub fn is_emulated(instruction: &Instruction) -> bool {
    let is_plain_nop = instruction.code() == Code::Nopd && instruction.len() == 1;
    let is_branch = instruction.is_jmp_short_or_near()
        || instruction.is_jcc_short_or_near()
        || instruction.is_call_near();
    (instruction.code() == Code::Push_r64 || is_plain_nop || is_branch) && can_be_probed(instruction)
}

/// The kernel leaves a probe on some instructions out without a word, and many kernels mistake a vector
/// instruction for the jump that has its opcode.
pub fn can_be_probed(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let has_refused_prefix = instruction.has_lock_prefix()
        || !matches!(instruction.segment_prefix(), Register::None | Register::FS | Register::GS);
    // A step runs only one round of a repeated instruction, and cannot be interrupted.
    let repeats = instruction.is_string_instruction();
    instruction.encoding() == EncodingKind::Legacy
        && !has_refused_prefix
        && !repeats
        && !instruction.is_privileged()
        && !matches!(
            instruction.flow_control(),
            FlowControl::Interrupt | FlowControl::Exception | FlowControl::XbeginXabortXend
        )
        && !matches!(instruction.mnemonic(), Syscall | Sysenter | Pushfq | Popfq | Iretq)
}

pub fn writes(access: OpAccess) -> bool {
    !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

/// A bit for each general register that it may change.
pub fn written_registers(instruction: &Instruction) -> u32 {
    let mut factory = InstructionInfoFactory::new();
    let written = factory.info(instruction).used_registers().iter().filter(|used| writes(used.access()));
    written
        .filter_map(|used| number(used.register()))
        .fold(0, |registers, register| registers | 1 << register)
}

/// Whether it changes nothing but registers, and then goes on.
pub fn only_computes(instruction: &Instruction) -> bool {
    let writes_memory = InstructionInfoFactory::new()
        .info(instruction)
        .used_memory()
        .iter()
        .any(|used| writes(used.access()));
    instruction.flow_control() == FlowControl::Next && !writes_memory
}

/// A word that is not zero if a jump is about to be taken.
pub fn is_taken(jump: &Instruction) -> Option<Fetch> {
    use ConditionCode::*;
    let [carry, parity, zero, sign, overflow] =
        [0, 2, 6, 7, 11].map(|bit| Fetch::Flags.extract(bit, 1, false));
    let less = sign.clone().with(plan::Code::Xor, overflow.clone());
    let condition = match jump.condition_code() {
        _ if jump.is_jmp_short_or_near() => return Some(Fetch::Constant(1)),
        _ if !jump.is_jcc_short_or_near() => return Option::None,
        o | no => overflow,
        b | ae => carry,
        e | ne => zero,
        be | a => carry.with(plan::Code::Or, zero),
        s | ns => sign,
        p | np => parity,
        l | ge => less,
        _ => less.with(plan::Code::Or, zero),
    };
    Some(if matches!(jump.condition_code(), no | ae | ne | a | ns | np | ge | g) {
        condition.negated()
    } else {
        condition
    })
}
