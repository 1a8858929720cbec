"""Recognizes the titles of a shop's charges, such as POSTAGE, which are no products."""

import re

_CHARGE = (
    r"postage|carriage|shipping|delivery|freight|packing|handling|discount|(sur)?charges?|"
    r"gift wrap(ping)?|tax|vat|adjustment|versand(kosten)?|frais de (port|livraison)"
)
_QUALIFIER = (
    r"and|costs?|fees?|(next|same) day|standard|express|priority|international|domestic|local|uk|"
    r"free|flat rate|bank|service|card|payment|sales"
)
_TITLE = re.compile(
    rf"(({_QUALIFIER}) )*({_CHARGE})( ({_CHARGE}|{_QUALIFIER}))*"
    r"|(\w+ ){0,2}(postage|fees?|commission|surcharge)|manual|samples|deposit|tip|adjust bad debt"
)


def is_charge(title: str) -> bool:
    return bool(_TITLE.fullmatch(" ".join(re.findall(r"\w+", title.lower()))))
