//! The sites of a USDT probe.

use pltrace_monitor::ast::{Name, PatternArgument};
use pltrace_monitor::{Diagnostic, plural};

use super::{Alternatives, Finder, Place, Spot, SpotKind};
use crate::native::capture::Operand;
use crate::native::ctype::CType;
use crate::native::location::Location;
use crate::native::x86_64::operands;

impl<'a> Finder<'a, '_> {
    pub(super) fn usdt(
        &self,
        provider: &Name,
        probe: &Name,
        arguments: &[PatternArgument],
    ) -> Result<Vec<Alternatives<'a>>, Diagnostic> {
        let mut places = Vec::new();
        for site in self.image.usdt_probes().into_iter().filter(|site| site.is(&provider.text, &probe.text)) {
            if let Some(extra) = arguments.get(site.arguments.len()) {
                let message = format!(
                    "`{}:{}` has only {}",
                    provider.text,
                    probe.text,
                    plural(site.arguments.len(), "argument")
                );
                return Err(Diagnostic::error(extra.span, message));
            }
            let named = arguments.iter().zip(&site.arguments).filter_map(|(argument, operand)| {
                Some((argument.name.as_ref()?.text.to_string(), self.argument(argument, operand)))
            });
            let description = format!("the probe in {}", self.function_name(site.address.0));
            let spot = Spot {
                address: site.address,
                kind: SpotKind::Usdt { semaphore: site.semaphore },
                description,
            };
            places.push(vec![Place { spot, function: None, names: named.collect() }]);
        }
        Ok(places)
    }

    fn argument(&self, argument: &PatternArgument, noted: &str) -> Operand<'a> {
        let located = usdt_type(noted).and_then(|(noted_type, operand)| {
            Some((noted_type, operands::parse(operand, &|name| self.image.variable(name))?))
        });
        let Some((noted_type, location)) = located else {
            return Operand::C(
                Location::Unavailable("is an operand that pltrace cannot read, or names a stripped symbol"),
                CType::Void,
            );
        };
        let Some(written) = &argument.written_type else {
            return Operand::C(location, noted_type);
        };
        // The note says how wide the value is, whatever it is then read as.
        let (bytes, is_signed) =
            noted_type.as_integer().unwrap_or((noted_type.size().unwrap_or(8) as u8, false));
        Operand::C(
            location.map_whole(|word| word.extract(0, 8 * bytes, is_signed), bytes),
            CType::parse(&written.text, self.info),
        )
    }
}

/// Splits an argument such as `-4@%eax` into its type and its operand.
pub fn usdt_type<'a>(noted: &str) -> Option<(CType<'a>, &str)> {
    // The oldest notes give no sizes.
    let (size, operand) = noted.split_once('@').unwrap_or(("8", noted));
    let bytes = size.trim_matches(['-', 'f']).parse().ok().filter(|bytes| matches!(bytes, 1 | 2 | 4 | 8))?;
    Some((
        if size.ends_with('f') {
            CType::Float { bytes }
        } else {
            CType::Int { bytes, is_signed: size.starts_with('-') }
        },
        operand,
    ))
}
